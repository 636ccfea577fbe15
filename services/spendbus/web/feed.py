"""Keeps the view current from the bus, and tells viewers what changed."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime

import msgspec

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import BusError
from spendbus.ledger import store
from spendbus.outcome import outcome_of
from spendbus.policy.budget_log import BudgetLog
from spendbus.tasks import Loop
from spendbus.web.view import KEPT_S, View
from spendbus_events import subjects
from spendbus_events.snapshots import Snapshot

_TICK_S = 0.1
_KEEP_ALIVE_S = 10.0
_BEHIND_MESSAGES = 32
_MOST_RUNS_IN_A_MESSAGE = 2000


class Feed:
    """It outlives any one connection to the bus."""

    def __init__(self) -> None:
        self.view = View()
        self.loaded = False
        self.on_snapshot: list[Callable[[Snapshot], None]] = []
        self._link: tuple[Bus, BudgetLog] | None = None
        self._position = 0
        self._created = ""
        self._changed: dict[str, Snapshot] = {}
        self._stirred = asyncio.Event()
        self._viewers: set[asyncio.Queue[bytes | None]] = set()

    @property
    def connected(self) -> bool:
        return self._link is not None and not self._link[0].closed.is_set()

    @property
    def link(self) -> tuple[Bus, BudgetLog]:
        if not self._link or not self.connected:
            raise BusError("the bus is not reachable; trying again")
        return self._link

    async def start(self, bus: Bus) -> list[Loop]:
        async def stir(_: object) -> None:
            self._stirred.set()

        info = await bus.api(f"STREAM.INFO.{streams.SNAPSHOTS}")
        if info["created"] != self._created or info["state"]["last_seq"] < self._position:  # Restored, or made anew.
            self.view, self.loaded, self._position, self._created = View(time.time()), False, 0, info["created"]
        await bus.subscribe(f"{subjects.LIVE}.budgets", stir)
        await bus.subscribe(f"{subjects.LIVE}.notice.budget.>", stir)
        self._link = bus, BudgetLog(bus)
        return [self._follow(bus), self._tell(), self._prune()]

    async def events(self) -> AsyncIterator[bytes]:
        """Server-sent events. A viewer that falls behind is dropped, and starts over when it comes back."""
        queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._viewers.add(queue)
        try:
            yield self._status()
            while True:
                try:
                    async with asyncio.timeout(_KEEP_ALIVE_S):
                        message = await queue.get()
                except TimeoutError:
                    message = b": still here\n\n"
                if message is None:
                    return
                yield message
        finally:
            self._viewers.discard(queue)

    def dismiss_viewers(self) -> None:
        for queue in self._viewers:
            queue.put_nowait(None)

    async def _follow(self, bus: Bus) -> None:
        everything = f"{subjects.SNAPSHOTS}.*.*"
        since = None if self._position else datetime.fromtimestamp(time.time() - KEPT_S, UTC)
        try:
            end = await streams.end_of(bus, streams.SNAPSHOTS)
            async for batch in pull.read(
                bus, streams.SNAPSHOTS, everything, from_position=self._position + 1, since=since
            ):
                await self._take(bus, batch)
            self._position, self.loaded = max(self._position, end), True
            self._changed.clear()
            self._send(self._status())
            async for batch in pull.follow(bus, streams.SNAPSHOTS, everything, from_position=self._position + 1):
                await self._take(bus, batch)
                self._stirred.set()
        finally:
            self._link = None
            self._send(self._status())

    async def _take(self, bus: Bus, batch: list[pull.Delivery]) -> None:
        newest = {each.subject: each for each in batch}
        runs = await store.snapshots_in(bus, [(subject, each.data) for subject, each in newest.items()])
        for position, run in sorted((newest[subjects.snapshot(run.run_id)].position, run) for run in runs):
            self.view.take(position, run)
            if self._viewers:
                self._changed[run.run_id] = run
            for listener in self.on_snapshot:
                listener(run)
        self._position = batch[-1].position

    async def _tell(self) -> None:
        """One message, encoded once, serves every viewer and everything that changed since the last."""
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            changed, self._changed = self._changed, {}
            if len(changed) > _MOST_RUNS_IN_A_MESSAGE:
                self._send(self._status())
            elif self._viewers:
                self._send(_event("runs", [outcome_of(run, None) for run in changed.values()]))
            await asyncio.sleep(_TICK_S)

    async def _prune(self) -> None:
        while True:
            await asyncio.sleep(3600)
            self.view.age(time.time())

    def _status(self) -> bytes:
        return _event("status", {"connected": self.connected, "loaded": self.loaded})

    def _send(self, message: bytes) -> None:
        for queue in list(self._viewers):
            if queue.qsize() >= _BEHIND_MESSAGES:
                self._viewers.discard(queue)
                while not queue.empty():
                    queue.get_nowait()
            queue.put_nowait(message if queue in self._viewers else None)


def _event(name: str, data: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), msgspec.json.encode(data))
