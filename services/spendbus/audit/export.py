"""The record as CloudEvents, one a line."""

from collections.abc import Callable

import msgspec

from spendbus.audit import record
from spendbus.bus import streams
from spendbus.bus.connection import Bus
from spendbus_events.decisions import Decision
from spendbus_events.runs import Numbered


async def export(bus: Bus, write: Callable[[bytes], object]) -> None:
    """Events, and then their decisions. A live run is cut at one point, so that the export replays cleanly."""
    end = (await streams.state(bus, streams.EVENTS))["last_seq"]
    last_seq: dict[str, int] = {}
    async for batch, stored in record.stored_events(bus, end):
        for event in batch.events:
            last_seq[event.subject] = max(
                event.seq if isinstance(event, Numbered) else 0, last_seq.get(event.subject, 0)
            )
        write(b"".join(map(_line, stored)))
    await record.catch_up(bus)
    async for decision, data in record.stored_decisions(bus):
        if not isinstance(decision, Decision) or decision.data.seq <= last_seq.get(decision.subject, -1):
            write(_line(data))


def _line(data: bytes) -> bytes:
    return (msgspec.json.format(data, indent=-1) if b"\n" in data else data) + b"\n"
