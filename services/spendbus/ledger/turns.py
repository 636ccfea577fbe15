"""The order in which the ledger writes snapshots.

The bus syncs one write at a time, and nothing overtakes there. So runs wait here instead, where the events of one run
come to share a write, and a run that somebody waits for goes first.
"""

import asyncio
import time
from contextlib import suppress
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

LONGEST_TURN = 256
BETWEEN_WRITES_S = 0.1
_PATIENCE_S = 0.25


class Turns(Generic[T]):
    def __init__(self) -> None:
        self.waiting: dict[str, tuple[float, dict[int, T]]] = {}
        """Oldest first: when each run is due, and what it brings, by position, since that may be delivered again."""
        self._hurried: dict[str, None] = {}
        self._stirred = asyncio.Event()

    def join(self, run_id: str, position: int, item: T, *, written_at_s: float) -> None:
        if not self.waiting:
            self._stirred.set()
        if run_id not in self.waiting:
            self.waiting[run_id] = max(time.monotonic(), written_at_s + BETWEEN_WRITES_S), {}
        self.waiting[run_id][1][position] = item

    def hurry(self, run_id: str) -> None:
        if run_id in self.waiting:
            self._hurried[run_id] = None
            self._stirred.set()

    async def next(self) -> dict[str, dict[int, T]]:
        while (overdue_s := self._overdue_s()) < 0 and not self._hurried:
            self._stirred.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(-overdue_s if self.waiting else None):
                    await self._stirred.wait()
        # One write at a time keeps a hurried run's wait short. Turns grow steeply as a backlog ages.
        length = min(LONGEST_TURN, 1 + int((overdue_s / _PATIENCE_S) ** 4)) if overdue_s >= 0 else 0
        run_ids = dict.fromkeys([*islice(self._hurried, LONGEST_TURN), *islice(self.waiting, length)])
        for run_id in run_ids:
            self._hurried.pop(run_id, None)
        return {run_id: self.waiting.pop(run_id)[1] for run_id in run_ids}

    def _overdue_s(self) -> float:
        return next((time.monotonic() - due_s for due_s, _ in self.waiting.values()), -1)
