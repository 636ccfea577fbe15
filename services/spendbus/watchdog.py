"""Makes a process tree die with this process, even by SIGKILL. A closing pipe is the signal, so it works on macOS."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil

# A shell waits, at no cost in memory or start-up. It freezes the tree's root at once, and Python then does the rest.
_WAIT = 'read -r _ && exit; kill -STOP "$1"; exec "$0" -P -m spendbus.watchdog "$1"'


class Watchdog:
    def __init__(self, pid: int) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, sys.executable, str(pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(b"\n")


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill(processes: list[psutil.Process]) -> None:
    """Kill these and all that they started. Each is frozen first, so that none starts another meanwhile."""
    frozen: set[psutil.Process] = set()
    while fresh := set(processes) - frozen:
        for process in fresh:
            with suppress(psutil.Error):
                process.suspend()
        frozen |= fresh
        processes = [child for process in fresh if process.is_running() for child in descendants(process.pid)]
    for process in frozen:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    kill([psutil.Process(int(sys.argv[1]))])
