"""The ledger service: it folds events, writes each snapshot at the expected revision, and then acknowledges."""

import asyncio
import time
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Stored, Write
from spendbus.ledger import store
from spendbus.ledger.fold import annotate, blank, evolve, is_pressing
from spendbus.ledger.intake import take_in
from spendbus.ledger.turns import Turns
from spendbus.log import logger
from spendbus.tasks import Loop
from spendbus_events import codec, subjects
from spendbus_events.envelope import sequence_of
from spendbus_events.runs import Numbered, RunEvent
from spendbus_events.snapshots import Snapshot, SnapshotTaken

SOURCE = "spendbus/ledger"
_CACHED_RUNS = 32_768

Arrivals = dict[int, tuple[RunEvent, pull.Delivery]]


class _Revision(NamedTuple):
    number: int
    snapshot: Snapshot
    written_at_s: float = 0


async def start(bus: Bus) -> list[Loop]:
    ledger = _Ledger(bus)
    await bus.subscribe(subjects.awaited("*"), ledger.hear_awaited)
    return [ledger.write(), *(ledger.take_in(stream, name) for stream, name, _ in streams.consumers("ledger"))]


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
        self._refolding = asyncio.Semaphore(subjects.PARTITIONS)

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
        self._bus.unfinished.add(self)

    async def hear_awaited(self, nudge: Any) -> None:
        self._turns.hurry(nudge.subject.rpartition(".")[2])

    async def write(self) -> None:
        while runs := await self._turns.next():
            beaten = await self._write(runs)
            while beaten:
                beaten = await self._write(beaten, afresh=True)
            await pull.acknowledge(self._bus, (each for run in runs.values() for _, each in run.values()))
            if not self._turns.waiting:
                self._bus.unfinished.discard(self)

    async def _write(self, runs: dict[str, Arrivals], *, afresh: bool = False) -> dict[str, Arrivals]:
        """Gives back the runs whose snapshot another replica wrote first."""
        known, unread = {}, []
        for run_id, arrivals in runs.items():
            # A run that begins here is unlikely to have a snapshot, and if it has, the write finds that out.
            revision = self._cache.get(run_id) or _before_any(arrivals)
            if not afresh and _follows(revision.snapshot, arrivals):
                known[run_id] = revision
            else:
                unread.append(run_id)
        changed = [revision for run_id, revision in known.items() if _extend(revision.snapshot, runs[run_id])]
        if unread:
            stored = await self._bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id) for run_id in unread])
            anew = [self._from_stored(run_id, runs[run_id], each) for run_id, each in zip(unread, stored, strict=True)]
            changed += filter(None, await asyncio.gather(*anew))
        written = await self._bus.append([snapshot_write(snapshot, number) for number, snapshot, _ in changed])
        beaten = {}
        for position, (_, snapshot, _) in zip(written, changed, strict=True):
            if position is None:
                beaten[snapshot.run_id] = runs[snapshot.run_id]
            if position is None or snapshot.end:
                self._cache.pop(snapshot.run_id, None)
            else:
                self._cache[snapshot.run_id] = _Revision(position, snapshot, time.monotonic())
        return beaten

    async def _from_stored(self, run_id: str, arrivals: Arrivals, stored: Stored | None) -> _Revision | None:
        """None if the stored snapshot has these events already."""
        number = stored.position if stored else 0
        snapshot = store.readable(run_id, stored.data) if stored else _before_any(arrivals).snapshot
        if snapshot is None:
            logger().warning("snapshot_unreadable", run_id=run_id)
        elif _follows(snapshot, arrivals):
            return _Revision(number, snapshot) if _extend(snapshot, arrivals) else None
        # Only the whole history tells a late event from a repeat or a conflict.
        async with self._refolding:
            return _Revision(number, await store.refolded(self._bus, run_id))


def _set_aside(delivery: pull.Delivery, error: Exception) -> Write:
    note = {"position": delivery.position, "subject": delivery.subject, "error": str(error)[:500]}
    logger().warning("event_set_aside", **note)
    return Write(f"{subjects.SET_ASIDE}.{delivery.position}", msgspec.json.encode(note), 0)


def _before_any(arrivals: Arrivals) -> _Revision:
    return _Revision(0, blank(arrivals[min(arrivals)][0]))


def _news(snapshot: Snapshot, arrivals: Arrivals) -> list[tuple[int, RunEvent]]:
    events = ((position, event) for position, (event, _) in sorted(arrivals.items()))
    return [each for each in events if each[0] > snapshot.position or not isinstance(each[1], Numbered)]


def _follows(snapshot: Snapshot, arrivals: Arrivals) -> bool:
    """Whether each numbered event is the run's next."""
    numbers = (event.seq for _, event in _news(snapshot, arrivals) if isinstance(event, Numbered))
    return all(seq == due for due, seq in enumerate(numbers, snapshot.last_seq + 1))


def _extend(snapshot: Snapshot, arrivals: Arrivals) -> bool:
    """Whether there was anything new."""
    for position, event in (news := _news(snapshot, arrivals)):
        if isinstance(event, Numbered):
            evolve(snapshot, event)
            snapshot.position = position
        else:
            annotate(snapshot, event)
    return bool(news)
