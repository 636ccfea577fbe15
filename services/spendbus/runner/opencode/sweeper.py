"""Deletes a session that was left running, even if this process is killed.

OpenCode's background service resumes every such session when it next starts, with no gate and so with no limit.
"""

import asyncio
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from spendbus import watchdog
from spendbus.log import logger

# As with the watchdog, a closing pipe is the signal. A standalone server resumes nothing.
_WAIT = 'read -r _ && exit; exec opencode session delete --standalone "$0"'
_DELETE_S = 15


class Sweeper:
    def __init__(self, session_id: str, env: Mapping[str, str]) -> None:
        self._session_id = session_id
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, session_id],
            env={**env, watchdog.MARK: "", "PWD": "/"},  # Unmarked, or the watchdog would kill it with the agent.
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    async def end(self, *, keep: bool) -> None:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._shell.communicate, b"\n" if keep else b"", _DELETE_S)
        if self._shell.returncode != 0:
            advice = f"run `opencode session delete --standalone {self._session_id}`"
            logger().warning("session_left_running", advice=advice)
