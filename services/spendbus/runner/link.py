"""A runner's link to the bus: it empties the outbox and hears decisions, through any number of outages."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from spendbus.bus import locate
from spendbus.bus.connection import NOT_PROVISIONED, Bus, NoResponders, Unanswered, Write
from spendbus.errors import BusError, SettingsError, SpendbusError, UnknownRun
from spendbus.log import logger
from spendbus.runner import outbox
from spendbus.settings import Site
from spendbus.tasks import until_first_ends
from spendbus_events import codec, subjects
from spendbus_events.asks import Admission, Claim, Grant, Pending, Resumable
from spendbus_events.decisions import Decision
from spendbus_events.envelope import Envelope

PULSE_S = 5.0
START_S = 30.0
_RETRY_S = 0.25
_NO_POSITION = 2**62
_LEASE_ANSWER_S = 2.0
# Each batch costs the bus a sync, so events that follow one closely wait to share the next, unless a call waits.
_BETWEEN_BATCHES_S = 0.05


class Listener(Protocol):
    def obey(self, decision: Decision) -> None: ...
    def on_nudge(self, budgets_revision: int | None = None) -> None: ...
    def on_acknowledged(self) -> None: ...


class Link:
    def __init__(self, site: Site, run_id: str, listener: Listener) -> None:
        self._site = site
        self._run_id = run_id
        self._listener = listener
        self._bus: Bus | None = None
        self._outbox: outbox.Outbox | None = None
        self._task: asyncio.Task[None] | None = None
        self._added = asyncio.Event()
        self._delivered = asyncio.Event()
        self._hurried = asyncio.Event()
        self.last_seq = 1

    @property
    def acknowledged(self) -> bool:
        return not (self._outbox and self._outbox.unacknowledged)

    def hurry(self) -> None:
        self._hurried.set()

    async def ask_lease(self, request: Admission | Claim) -> Grant:
        """A claim goes out only when the bus has the events that it speaks of."""
        try:
            if not self.acknowledged:
                self.hurry()
                async with asyncio.timeout(_LEASE_ANSWER_S):
                    await self._delivered.wait()
            if self._task is None and (self._bus is None or self._bus.closed.is_set()):
                self._bus = await self._connect()
            if self._bus:
                subject, body = f"{subjects.ASK}.lease.{self._run_id}", msgspec.json.encode(request)
                return msgspec.json.decode(await self._bus.ask(subject, body, _LEASE_ANSWER_S), type=Grant)
        except Unanswered:
            if self._task is None and self._bus:  # Its server may be the one that is cut off.
                await self._bus.close()
            raise
        except (TimeoutError, msgspec.DecodeError):
            pass
        raise BusError("the bus does not answer")

    async def check_provisioned(self) -> None:
        """A runner may not list streams, so it tries a write that any stream refuses.

        In a cluster that proves nothing, since a stream between leaders does not answer either.
        """
        assert self._bus
        if self._bus.clustered:
            await self._bus.close()  # Another server may reach the policy service.
            return
        try:
            await self._bus.append([Write(subjects.history(self._run_id, "run"), b"", after=_NO_POSITION)])
        except NoResponders as error:
            raise BusError(f"NATS at {self._bus.address} has no spendbus streams; {NOT_PROVISIONED}") from error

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
            await self._deliver_start(self._outbox, self._bus)
        finally:
            self._outbox.unacknowledged.clear()
        self._task = asyncio.create_task(self._stay_linked())

    async def _deliver_start(self, box: outbox.Outbox, bus: Bus) -> None:
        """A cluster gets the time to elect a leader."""
        deadline_s, clustered = time.monotonic() + START_S, bus.clustered
        while True:
            try:
                if bus.closed.is_set():
                    bus = self._bus = await self._connect()
                return await box.deliver(bus, 1)
            except BusError as error:
                if not (clustered and (bus.closed.is_set() or bus.may_pass(error))) or time.monotonic() > deadline_s:
                    raise
            await bus.close()
            await asyncio.sleep(_RETRY_S)

    def add(self, event: Envelope) -> None:
        assert self._outbox
        self._outbox.add(event)
        self.last_seq = getattr(event, "seq", self.last_seq)
        self._delivered.clear()
        self._added.set()

    async def close(self) -> None:
        """Flush. What the bus does not take in time stays on disk for the next command."""
        self.hurry()
        try:
            if self._outbox and self._outbox.unacknowledged:
                if self._task is None or self._task.done():  # The event loop is closing, and has cancelled it.
                    self._task = asyncio.create_task(self._stay_linked())
                async with asyncio.timeout(self._site.flush_s):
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
        for whom in ("all", f"run.{self._run_id}"):
            await bus.subscribe(f"{subjects.NUDGE}.{whom}", self._hear_nudge)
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
            if self._outbox and self._outbox.unacknowledged:  # The disk is their only home for now.
                await asyncio.to_thread(self._outbox.sync)
            await asyncio.sleep(_RETRY_S)

    async def _publish(self, bus: Bus) -> None:
        assert self._outbox
        while True:
            self._added.clear()
            while count := len(self._outbox.unacknowledged):
                await self._outbox.deliver(bus, count)
                if not self._hurried.is_set():
                    break
            self._hurried.clear()
            if self.acknowledged:
                self._delivered.set()
                self._listener.on_acknowledged()
            pause = asyncio.get_running_loop().call_later(_BETWEEN_BATCHES_S, self._hurried.set)
            await self._hurried.wait()
            pause.cancel()
            if self.acknowledged:
                self._hurried.clear()
                await self._added.wait()

    async def _ask(self, bus: Bus, *, at_once: bool) -> None:
        """A push can be missed, so the stored decisions are asked for too. The asking is also the run's pulse."""
        await asyncio.sleep(0 if at_once else PULSE_S)
        while True:
            with suppress(BusError, msgspec.DecodeError):  # The policy service is down; the meter decides alone.
                answer = await bus.ask(f"{subjects.ASK}.pending.{self._run_id}")
                pending = msgspec.json.decode(answer, type=Pending)
                for decision in pending.decisions:
                    if decision.subject == self._run_id:
                        self._listener.obey(decision)
                self._listener.on_nudge(pending.budgets_revision)
            await asyncio.sleep(PULSE_S)

    async def _hear_nudge(self, _: object) -> None:
        self._listener.on_nudge()

    async def _hear(self, message: Any) -> None:
        if (decision := codec.decision_in(message.data)) and decision.subject == self._run_id:
            self._listener.obey(decision)
