"""The ledger service: it folds events, writes each snapshot at the expected revision, and then acknowledges."""

import asyncio
import time
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Write
from spendbus.ledger import store
from spendbus.ledger.extending import extend, news_for
from spendbus.ledger.fold import blank, is_pressing
from spendbus.ledger.intake import take_in
from spendbus.ledger.turns import Turns
from spendbus.log import logger
from spendbus.tasks import Loop
from spendbus_events import codec, subjects
from spendbus_events.envelope import sequence_of
from spendbus_events.runs import RunEvent
from spendbus_events.snapshots import Snapshot, SnapshotTaken

SOURCE = "spendbus/ledger"
_CACHED_RUNS = 32_768
_MENDED_AT_ONCE = 8

Arrivals = dict[int, tuple[RunEvent, pull.Delivery]]


class _Revision(NamedTuple):
    number: int
    snapshot: Snapshot
    written_at_s: float = 0


async def start(bus: Bus) -> list[Loop]:
    ledger = _Ledger(bus)
    await bus.subscribe(subjects.awaited("*"), ledger.hear_awaited)
    intakes = [ledger.take_in(stream, name) for stream, name, _ in streams.consumers("ledger")]
    return [*intakes, ledger.write(), *(ledger.mend() for _ in range(_MENDED_AT_ONCE))]


def snapshot_write(snapshot: Snapshot, after: int | None) -> Write:
    run_id = snapshot.run_id
    event = SnapshotTaken(
        id=f"{run_id}:snapshot:{after}",
        source=SOURCE,
        subject=run_id,
        time=snapshot.updated_at,
        data=snapshot,
        sequence=sequence_of(after or 0),
    )
    return Write(subjects.snapshot(run_id), codec.encode(event), after)


class _Ledger:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # It only saves a read. If another replica has moved on, the write fails and the snapshot is read again.
        self._cache: LRUCache[str, _Revision] = LRUCache(_CACHED_RUNS)
        self._turns: Turns[tuple[RunEvent, pull.Delivery]] = Turns()
        self._apart: dict[str, Arrivals] = {}
        self._to_mend: asyncio.Queue[str] = asyncio.Queue()

    async def take_in(self, stream: str, consumer: str) -> None:
        async for batch in pull.consume(self._bus, stream, consumer):
            set_aside, passed_over = [], []
            for delivery in batch:
                try:
                    if isinstance(event := take_in(delivery.subject, delivery.data, delivery.stored_at_s), RunEvent):
                        self._queue(event, delivery)
                        continue
                except codec.Undecodable as error:
                    set_aside.append(_set_aside(delivery, error))
                passed_over.append(delivery)
            await self._bus.append(set_aside)
            await pull.acknowledge(self._bus, passed_over)

    def _queue(self, event: RunEvent, delivery: pull.Delivery) -> None:
        known = self._cache.get(run_id := event.subject)
        self._turns.join(run_id, delivery.position, (event, delivery), written_at_s=known.written_at_s if known else 0)
        if is_pressing(known.snapshot if known else None, event):
            self._turns.hurry(run_id)
        self._bus.unfinished.add(delivery.position)

    async def hear_awaited(self, nudge: Any) -> None:
        self._turns.hurry(nudge.subject.rpartition(".")[2])

    async def write(self) -> None:
        while runs := await self._turns.next():
            for run_id in runs.keys() & self._apart.keys():
                self._apart[run_id] |= runs.pop(run_id)
            beaten = await self._write(runs, list(runs), afresh=False)
            while beaten:
                beaten = await self._write(runs, beaten, afresh=True)
            for arrivals in runs.values():
                await self._finish(arrivals)

    async def _write(self, runs: dict[str, Arrivals], run_ids: list[str], *, afresh: bool) -> list[str]:
        """Gives the runs whose snapshot another replica wrote first. One that is set apart leaves `runs`."""
        changed, unread = [], []
        for run_id in run_ids:
            # A run that begins here is unlikely to have a snapshot, and if it has, the write finds that out.
            number, snapshot, _ = self._cache.get(run_id) or _Revision(0, _blank(runs[run_id]))
            if afresh or (news := news_for(snapshot, _events(runs[run_id]))) is None:
                unread.append(run_id)
            elif news:
                changed.append(_Revision(number, extend(snapshot, news)))
        stored = await self._bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id) for run_id in unread])
        for run_id, each in zip(unread, stored, strict=True):
            found = store.readable(run_id, each.data) if each else _blank(runs[run_id])
            if not found or (news := news_for(found, _events(runs[run_id]))) is None:
                self._apart[run_id] = runs.pop(run_id)
                self._to_mend.put_nowait(run_id)
            elif news:
                changed.append(_Revision(each.position if each else 0, extend(found, news)))
        return await self._store(changed)

    async def mend(self) -> None:
        """Runs that need events from the stream are folded apart, so that no other run waits for the reading."""
        while run_id := await self._to_mend.get():
            arrivals, self._apart[run_id] = self._apart[run_id], {}
            while await self._store(await self._from_the_stream(run_id, arrivals)):
                pass
            await self._finish(arrivals)
            for event, delivery in self._apart.pop(run_id).values():
                self._queue(event, delivery)

    async def _from_the_stream(self, run_id: str, arrivals: Arrivals) -> list[_Revision]:
        [stored] = await self._bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id)])
        if stored and (snapshot := store.readable(run_id, stored.data)):  # Mostly another replica has the others.
            since = dict(await store.history(self._bus, run_id, from_position=snapshot.position + 1))
            if (news := news_for(snapshot, _events(arrivals) | since)) is not None:
                return [_Revision(stored.position, extend(snapshot, news))] if news else []
        elif stored:
            logger().warning("snapshot_unreadable", run_id=run_id)
        return [_Revision(stored.position if stored else 0, await store.refolded(self._bus, run_id))]

    async def _store(self, changed: list[_Revision]) -> list[str]:
        written = await self._bus.append([snapshot_write(snapshot, number) for number, snapshot, _ in changed])
        for position, (_, snapshot, _) in zip(written, changed, strict=True):
            if position is None or snapshot.end:
                self._cache.pop(snapshot.run_id, None)
            else:
                self._cache[snapshot.run_id] = _Revision(position, snapshot, time.monotonic())
        return [each.snapshot.run_id for position, each in zip(written, changed, strict=True) if position is None]

    async def _finish(self, arrivals: Arrivals) -> None:
        await pull.acknowledge(self._bus, (delivery for _, delivery in arrivals.values()))
        self._bus.unfinished.difference_update(arrivals)


def _set_aside(delivery: pull.Delivery, error: Exception) -> Write:
    note = {"position": delivery.position, "subject": delivery.subject, "error": str(error)[:500]}
    logger().warning("event_set_aside", **note)
    return Write(f"{subjects.SET_ASIDE}.{delivery.position}", msgspec.json.encode(note), 0)


def _blank(arrivals: Arrivals) -> Snapshot:
    return blank(arrivals[min(arrivals)][0])


def _events(arrivals: Arrivals) -> dict[int, RunEvent]:
    return {position: event for position, (event, _) in arrivals.items()}
