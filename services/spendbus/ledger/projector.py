"""The ledger service: it folds a batch, writes each snapshot at the expected revision, and then acknowledges."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Write
from spendbus.ledger import store
from spendbus.ledger.fold import annotate, blank, evolve
from spendbus.ledger.intake import take_in
from spendbus.log import logger
from spendbus.tasks import Loop
from spendbus_events import codec, subjects
from spendbus_events.envelope import sequence_of
from spendbus_events.runs import Numbered, RunEvent
from spendbus_events.snapshots import Snapshot, SnapshotTaken

SOURCE = "spendbus/ledger"
_CACHED_RUNS = 4096

Arrivals = list[tuple[int, RunEvent]]


class _Revision(NamedTuple):
    number: int
    snapshot: Snapshot


async def start(bus: Bus) -> list[Loop]:
    return [_Partition(bus).project(stream, name) for stream, name, _ in streams.consumers("ledger")]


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


class _Partition:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        # It only saves a read. If another replica has moved on, the write fails and the snapshot is read again.
        self.cache: LRUCache[str, _Revision] = LRUCache(_CACHED_RUNS)

    async def project(self, stream: str, consumer: str) -> None:
        async for batch in pull.consume(self.bus, stream, consumer):
            runs = await self._sort(batch)
            # A run that begins here is unlikely to have a snapshot, and if it has, the write finds that out.
            unread = [run_id for run_id, ((_, first), *_) in runs.items() if getattr(first, "seq", 0) != 1]
            while runs:
                runs = await self._write(runs, unread)
                unread = list(runs)
            await pull.acknowledge(self.bus, batch)

    async def _sort(self, batch: list[pull.Delivery]) -> dict[str, Arrivals]:
        runs: dict[str, Arrivals] = defaultdict(list)
        set_aside = []
        for delivery in batch:
            try:
                if isinstance(event := take_in(delivery.subject, delivery.data, delivery.stored_at_s), RunEvent):
                    runs[event.subject].append((delivery.position, event))
            except codec.Undecodable as error:
                note = {"position": delivery.position, "subject": delivery.subject, "error": str(error)[:500]}
                logger().warning("event_set_aside", **note)
                set_aside.append(Write(f"{subjects.SET_ASIDE}.{delivery.position}", msgspec.json.encode(note), 0))
        await self.bus.append(set_aside)
        return runs

    async def _write(self, runs: dict[str, Arrivals], unread: list[str]) -> dict[str, Arrivals]:
        """Gives back the runs whose snapshot another replica wrote first."""
        known = {run_id: self.cache.pop(run_id) for run_id in runs if run_id in self.cache}
        unread = [run_id for run_id in unread if run_id not in known]
        stored = await self.bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id) for run_id in unread])
        changed, corrupt = [], set()
        for run_id, found in zip(unread, stored, strict=True):
            if found and (snapshot := store.readable(run_id, found.data)):
                known[run_id] = _Revision(found.position, snapshot)
            elif found:
                logger().warning("snapshot_unreadable", run_id=run_id)
                changed.append(_Revision(found.position, await store.refolded(self.bus, run_id)))
                corrupt.add(run_id)
        for run_id, arrivals in runs.items():
            if run_id in corrupt:
                continue
            number, snapshot = known.get(run_id) or (0, blank(arrivals[0][1]))
            if news := [each for each in arrivals if each[0] > snapshot.position or not isinstance(each[1], Numbered)]:
                if not _extend(snapshot, news):
                    snapshot = await store.refolded(self.bus, run_id)
                changed.append(_Revision(number, snapshot))
        written = await self.bus.append([snapshot_write(snapshot, number) for number, snapshot in changed])
        beaten = {}
        for position, (_, snapshot) in zip(written, changed, strict=True):
            if position is None:
                beaten[snapshot.run_id] = runs[snapshot.run_id]
            elif snapshot.end is None:
                self.cache[snapshot.run_id] = _Revision(position, snapshot)
        return beaten


def _extend(snapshot: Snapshot, arrivals: Arrivals) -> bool:
    """False if an event is not the run's next: only the whole history tells a late one from a repeat or a conflict."""
    for position, event in arrivals:
        if not isinstance(event, Numbered):
            annotate(snapshot, event)
        elif event.seq == snapshot.last_seq + 1:
            evolve(snapshot, event)
            snapshot.position = position
        else:
            return False
    return True
