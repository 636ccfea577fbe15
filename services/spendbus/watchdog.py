"""Makes a process tree die with this process, even by SIGKILL. A closing pipe is the signal, so it works on macOS."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

MARK = "SPENDBUS_RUN_ID"
"""In the agent's environment. It also finds the processes that left the tree, as with `nohup … &`."""

# A shell waits, at no cost in memory or start-up. It freezes the tree's root at once, and Python then does the rest.
_WAIT = 'read -r _ && exit; kill -STOP "$1"; exec "$0" -P -m spendbus.watchdog "$1" "$2"'
_EXIT_S = 10


class Watchdog:
    def __init__(self, process: Any, run_id: str = "") -> None:
        """`process` is asyncio's or anyio's."""
        self._process = process
        self._run_id = run_id
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, sys.executable, str(process.pid), run_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    async def end(self) -> None:
        """Let the process exit on SIGTERM, and kill whatever is left of its tree."""
        if self._shell.returncode is not None:
            return
        tree = []
        if self._process.returncode is None:
            tree = _tree(self._process.pid)
            with suppress(ProcessLookupError):
                self._process.terminate()
            with suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_S):
                    while self._process.returncode is None:  # wait() would also wait for pipes that children hold.
                        await asyncio.sleep(0.002)
        _kill(tree + _marked(self._run_id))
        self._shell.communicate(b"\n")


def _tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _marked(run_id: str) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids() if run_id else ():
        with suppress(psutil.Error, OSError):
            if pid != os.getpid() and (process := psutil.Process(pid)).environ().get(MARK) == run_id:
                found.append(process)
    return found


def _kill(processes: list[psutil.Process]) -> None:
    """These and all that they started. Each is frozen first, so that none starts another meanwhile."""
    frozen: set[psutil.Process] = set()
    while fresh := {process for process in processes if process.is_running()} - frozen:
        for process in fresh:
            with suppress(psutil.Error):
                process.suspend()
        frozen |= fresh
        processes = [each for process in fresh for each in _tree(process.pid)]
    for process in frozen:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _kill(_tree(int(sys.argv[1])) + _marked(sys.argv[2]))
