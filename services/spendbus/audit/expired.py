"""The runs whose first events a retention has removed. Their snapshots stand in for them."""

from spendbus.audit import record
from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.ledger import store
from spendbus_events import subjects
from spendbus_events.runs import Numbered


async def expired_runs(bus: Bus) -> dict[str, bytes]:
    """Each one's snapshot, as stored."""
    if (await streams.state(bus, streams.EVENTS))["first_seq"] <= 1:
        return {}
    begun: dict[str, bytes] = {}
    async for deliveries in pull.read(bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*"):
        for subject, data, *_ in deliveries:
            if (run := store.readable(subject.rpartition(".")[2], data)) and run.start:
                begun[run.run_id] = data
    async for batch, _ in record.stored_events(bus, await streams.end_of(bus, streams.EVENTS)):
        for event in batch.events:
            if isinstance(event, Numbered) and event.seq == 1:
                begun.pop(event.subject, None)
    return begun
