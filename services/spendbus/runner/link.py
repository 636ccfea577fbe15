"""A runner's link to the bus: it empties the outbox and hears decisions, through any number of outages."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from spendbus.bus import locate
from spendbus.bus.connection import Bus
from spendbus.errors import BusError, SettingsError, SpendbusError, UnknownRun
from spendbus.log import logger
from spendbus.runner import outbox
from spendbus.settings import Site
from spendbus.tasks import until_first_ends
from spendbus_events import codec, subjects
from spendbus_events.asks import Pending, Resumable
from spendbus_events.decisions import AbortIssued, Decision, NoticeIssued
from spendbus_events.envelope import Envelope

PULSE_S = 5.0
FLUSH_S = 10.0
_RETRY_S = 0.25
# Each batch costs a sync here and another on the bus, so events that follow one closely wait to share the next.
_BETWEEN_BATCHES_S = 0.25


class Link:
    def __init__(self, site: Site, run_id: str, obey: Callable[[Decision], None]) -> None:
        self._site = site
        self._run_id = run_id
        self._obey = obey
        self._bus: Bus | None = None
        self._outbox: outbox.Outbox | None = None
        self._task: asyncio.Task[None] | None = None
        self._added = asyncio.Event()
        self._delivered = asyncio.Event()
        self._closing = asyncio.Event()

    async def open(self) -> None:
        self._bus = await self._connect()
        logger()  # Loaded now, while the runtime starts, and not for the completion line.
        await outbox.deliver_left_behind(self._site, self._bus)

    async def resumable(self, run_id: str) -> Resumable:
        assert self._bus
        if not subjects.is_run_id(run_id):
            raise UnknownRun(run_id)
        try:
            found = msgspec.json.decode(await self._bus.ask(f"{subjects.ASK}.resume.{run_id}"), type=Resumable)
        except BusError as error:
            raise BusError(f"cannot resume {run_id}: {error}; is `spendbus serve policy` running?") from error
        if not found.known:
            raise UnknownRun(run_id)
        if found.state is None:
            raise SettingsError(f"run {run_id} saved no state, so there is nothing to resume; start a new run")
        return found

    async def begin(self, started: Envelope) -> None:
        """A run that the bus does not take never starts."""
        assert self._bus
        self._outbox = outbox.Outbox.create(self._site, self._run_id)
        self._outbox.add(started)
        try:
            await self._outbox.deliver(self._bus, 1)
        finally:
            self._outbox.unacknowledged.clear()
        self._task = asyncio.create_task(self._stay_linked())

    def add(self, event: Envelope) -> None:
        assert self._outbox
        self._outbox.add(event)
        self._delivered.clear()
        self._added.set()

    async def close(self) -> None:
        """Flush. What the bus does not take in time stays on disk for the next command."""
        self._closing.set()
        try:
            if self._outbox and self._outbox.unacknowledged:
                if self._task is None or self._task.done():  # The event loop is closing, and has cancelled it.
                    self._task = asyncio.create_task(self._stay_linked())
                async with asyncio.timeout(FLUSH_S):
                    await self._delivered.wait()
        except TimeoutError:
            assert self._outbox
            logger().warning("outbox_kept", run_id=self._run_id, path=str(self._outbox.path))
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._bus:
            await self._bus.close()
        if self._outbox:
            self._outbox.close()
        self._task = self._bus = self._outbox = None

    async def _connect(self) -> Bus:
        bus = await locate.connect(self._site, "runner")
        for kind in ("notice", "command"):
            await bus.subscribe(subjects.decisions(self._run_id, subjects.LIVE, kind), self._hear)
        return bus

    async def _stay_linked(self) -> None:
        warned = False
        while True:
            try:
                reconnected = self._bus is None
                self._bus = self._bus or await self._connect()
                async with self._bus as bus:
                    await until_first_ends(self._publish(bus), self._ask(bus, at_once=reconnected), bus.closed.wait())
            except SpendbusError as error:
                if not warned:
                    logger().warning("bus_unavailable", run_id=self._run_id, error=str(error))
                warned = True
            finally:
                self._bus = None
            await asyncio.sleep(_RETRY_S)

    async def _publish(self, bus: Bus) -> None:
        assert self._outbox
        while True:
            self._added.clear()
            if count := len(self._outbox.unacknowledged):
                # Synced first, so that after a power cut the outbox is never behind the bus.
                await asyncio.to_thread(self._outbox.sync)
                await self._outbox.deliver(bus, count)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_BETWEEN_BATCHES_S):
                        await self._closing.wait()
            else:
                self._delivered.set()
                await self._added.wait()

    async def _ask(self, bus: Bus, *, at_once: bool) -> None:
        """A push can be missed, so the stored decisions are asked for too. The asking is also the run's pulse."""
        await asyncio.sleep(0 if at_once else PULSE_S)
        while True:
            with suppress(BusError, msgspec.DecodeError):  # The policy service is down; the meter decides alone.
                answer = await bus.ask(f"{subjects.ASK}.pending.{self._run_id}")
                for decision in msgspec.json.decode(answer, type=Pending).decisions:
                    self._obey(decision)
            await asyncio.sleep(PULSE_S)

    async def _hear(self, message: Any) -> None:
        with suppress(codec.Undecodable):
            event = codec.decode(message.data)
            if isinstance(event, (NoticeIssued, AbortIssued)) and event.subject == self._run_id:
                self._obey(event)
