"""Reading runs back from the bus: their snapshots, events and saved state."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import UnknownRun
from spendbus.ledger.fold import annotate, evolve, fold, last_news
from spendbus.ledger.intake import take_in
from spendbus_events import codec, subjects
from spendbus_events.runs import Numbered, RunEvent, StateText
from spendbus_events.snapshots import Snapshot, SnapshotTaken

_decode_snapshot = msgspec.json.Decoder(SnapshotTaken).decode


def snapshot_in(data: bytes) -> Snapshot:
    return _decode_snapshot(data).data


def readable(run_id: str, data: bytes) -> Snapshot | None:
    try:
        snapshot = snapshot_in(data)
    except (ValueError, RecursionError):
        return None
    return snapshot if snapshot.run_id == run_id else None


async def snapshots_in(bus: Bus, messages: Iterable[tuple[str, bytes]]) -> list[Snapshot]:
    """From subjects and their bytes. A snapshot is a cache, so the events stand in for one that cannot be read."""
    found = []
    for subject, data in messages:
        run_id = subject.rpartition(".")[2]
        if snapshot := readable(run_id, data) or await _stand_in(bus, run_id):
            found.append(snapshot)
    return found


async def _stand_in(bus: Bus, run_id: str) -> Snapshot | None:
    try:
        return await refolded(bus, run_id)
    except UnknownRun:
        return None


async def snapshots(bus: Bus, run_ids: Sequence[str]) -> list[Snapshot | None]:
    stored = await bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id) for run_id in run_ids])
    return [
        readable(run_id, each.data) or await _stand_in(bus, run_id) if each else None
        for run_id, each in zip(run_ids, stored, strict=True)
    ]


async def newest_snapshots(bus: Bus, count: int, wanted: Callable[[Snapshot], bool]) -> list[Snapshot]:
    """Those of the runs that changed last, newest first. It reads only as much of the stream's tail as it needs."""
    end = await streams.end_of(bus, streams.SNAPSHOTS)
    span = count * 16
    while True:
        newest: dict[str, Snapshot] = {}
        async for batch in pull.read(bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*", from_position=end - span):
            for run in await snapshots_in(bus, [(delivery.subject, delivery.data) for delivery in batch]):
                newest.pop(run.run_id, None)
                if wanted(run):
                    newest[run.run_id] = run
        if len(newest) >= count or span >= end:
            return list(newest.values())[: -count - 1 : -1]
        span *= 8


async def history(bus: Bus, run_id: str, *, from_position: int = 1) -> list[tuple[int, RunEvent]]:
    """A run's events with their positions, in the order stored."""
    events = []
    if subjects.is_run_id(run_id):
        async for batch in pull.read(bus, streams.EVENTS, subjects.history(run_id), from_position=from_position):
            for delivery in batch:
                try:
                    event = take_in(delivery.subject, delivery.data, delivery.stored_at_s)
                except codec.Undecodable:
                    continue  # The projector has set it aside.
                if isinstance(event, RunEvent):
                    events.append((delivery.position, event))
    return events


async def refolded(bus: Bus, run_id: str) -> Snapshot:
    """From the run's events, however far behind the ledger is."""
    return (await with_events(bus, run_id))[0]


async def with_events(bus: Bus, run_id: str) -> tuple[Snapshot, list[RunEvent]]:
    """Where a retention has removed the run's first events, its snapshot stands in for them and none are given."""
    events = await history(bus, run_id)
    numbered = [(position, event) for position, event in events if isinstance(event, Numbered)]
    base = await _under_a_retention(bus, run_id)
    # An outbox that is delivered late may bring the first events back, as repeats.
    if base and (all(event.seq != 1 for _, event in numbered) or base.position < numbered[0][0]):
        for position, event in sorted(numbered, key=lambda each: each[1].seq):
            if event.seq > base.last_seq:
                evolve(base, event)
                base.position = max(base.position, position)
        for _, control in events:
            if not isinstance(control, Numbered):
                annotate(base, control)
        return base, []
    if not events:
        raise UnknownRun(run_id)
    snapshot = fold(event for _, event in events)
    snapshot.position = last_news(numbered)
    return snapshot, [event for _, event in events]


async def _under_a_retention(bus: Bus, run_id: str) -> Snapshot | None:
    if not subjects.is_run_id(run_id) or (await streams.state(bus, streams.EVENTS))["first_seq"] <= 1:
        return None
    [stored] = await bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id)])
    return run if stored and (run := readable(run_id, stored.data)) and run.start else None


async def saved_states(bus: Bus, run_ids: Sequence[str]) -> list[str | None]:
    """The state that each run saved last."""
    stored = await bus.last(streams.STATE, [subjects.state(run_id) for run_id in run_ids])
    return [_state_in(each.data) if each else None for each in stored]


def _state_in(data: bytes) -> str | None:
    return event.data.text if isinstance(event := codec.readable(data), StateText) else None
