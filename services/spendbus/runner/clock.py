"""A run's timeout, which counts only the time that the agent works."""

import asyncio
from collections.abc import Callable


class Clock:
    def __init__(self, timeout_s: float, expire: Callable[[], None]) -> None:
        self._left_s = timeout_s
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None

    def run(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._left_s, self._expire)

    def pause(self) -> None:
        if self._timer:
            self._left_s = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None
