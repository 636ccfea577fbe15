"""The record as CloudEvents, one a line."""

from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from spendbus.audit import record
from spendbus.audit.expired import expired_runs
from spendbus.audit.folding import EXPORTER
from spendbus.audit.record import Progress, silently
from spendbus.audit.selected import selected_runs
from spendbus.audit.spend import Selection
from spendbus.bus import lag, streams
from spendbus.bus.connection import Bus
from spendbus_events.decisions import Decision
from spendbus_events.runs import AbortRequested, Numbered, RunStarted

_TRIES = 5
_EVERYTHING = Selection()


async def export(
    bus: Bus, write: Callable[[bytes], object], selection: Selection = _EVERYTHING, progress: Progress = silently
) -> bool:
    """Budget changes, events and decisions, up to one cut. False if the budgets never held still for the cut.

    A selection gives whole runs and no budgets, whose decisions rest on the other runs too.
    """
    whole = selection == _EVERYTHING
    expired = await expired_runs(bus)
    for _ in range(_TRIES):
        cut = await record.cut(bus)
        await lag.catch_up(bus)
        if still := not whole or await _budgets_still(bus, cut):
            break
    chosen = None if whole else {run.run_id async for runs in selected_runs(bus, selection) for run in runs}
    if whole:
        async for _, delivery in record.stored_changes(bus):
            if delivery.position <= cut.changes:
                write(_line(delivery.data))
    write(b"".join(_line(data) for run_id, data in expired.items() if chosen is None or run_id in chosen))
    last_seq: dict[str, int] = {}
    aborted: set[str] = set()
    capped = False
    async for batch, kept in record.stored_events(bus, cut.events):
        lines = []
        for event, delivery in zip(batch.events, kept, strict=True):
            if chosen is None or event.subject in chosen:
                lines.append(_line(delivery.data))
                if isinstance(event, Numbered):
                    last_seq[event.subject] = max(event.seq, last_seq.get(event.subject, 0))
                    capped |= isinstance(event, RunStarted) and bool(event.data.thread_cap_nano_usd)
                elif isinstance(event, AbortRequested):
                    aborted.add(event.subject)
        write(b"".join(lines))
        progress(kept[-1].position if kept else 0, cut.events)
    async for decision, delivery in record.stored_decisions(bus):
        before_cut = delivery.position <= cut.decisions
        if not isinstance(decision, Decision) or decision.data.budget:
            wanted = whole and before_cut
        elif before_cut:
            wanted = chosen is None or decision.subject in chosen
        elif decision.data.seq:
            wanted = decision.data.seq <= last_seq.get(decision.subject, 0)
        else:
            wanted = decision.subject in aborted
        if wanted:
            write(_line(delivery.data))
    if capped and not whole:  # A thread's cap is in its runs' events, so replay would look for its decisions.
        now = datetime.now(UTC)
        note = {"specversion": "1.0", "type": "spendbus.export.filtered.v1", "id": f"export:{now.isoformat()}"}
        write(_line(msgspec.json.encode(note | {"source": EXPORTER, "subject": "export", "time": now})))
    return still


async def _budgets_still(bus: Bus, cut: record.Cut) -> bool:
    """A later decision of a budget may answer for spend before the cut, and cite events after it."""
    later = [each async for each, _ in record.stored_decisions(bus, cut.decisions)]
    decided = any(isinstance(each, Decision) and each.data.budget for each in later)
    return not decided and await streams.end_of(bus, streams.BUDGETS) == cut.changes


def _line(data: bytes) -> bytes:
    if b"\n" in data:  # JSON has no line break inside a string.
        try:
            data = msgspec.json.format(data, indent=-1)
        except msgspec.DecodeError:
            data = data.replace(b"\n", b" ")
    return data + b"\n"
