"""What replay checks of one run. Pure."""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from spendbus.policy.ladder import decide
from spendbus_events.decisions import Decision, NoticeIssued
from spendbus_events.money import NANO_PER_USD
from spendbus_events.snapshots import Snapshot


class Problem(Struct, frozen=True, omit_defaults=True):
    kind: str
    run_id: str | None
    seq: int | None
    detail: str
    budget: str | None = None
    """With no run, `seq` is the number of this budget's decision or change."""
    window_start_s: int | None = None


def exactly(nano_usd: int) -> str:
    whole, part = divmod(abs(nano_usd), NANO_PER_USD)
    return f"{'-' * (nano_usd < 0)}${whole}.{part:09}"


def in_events(run: Snapshot) -> Iterator[Problem]:
    for first, last in run.gaps:
        missing = f"event {first} is" if first == last else f"events {first} to {last} are"
        yield Problem("gap", run.run_id, first, f"{missing} missing")
    for conflict in run.conflicts:
        yield Problem("conflict", run.run_id, conflict.seq, conflict.what)
    if run.end and run.end.cost_nano_usd not in (None, run.total_nano_usd):
        yield _differs(run, "its runner counted", run.end.cost_nano_usd or 0)


def in_decisions(run: Snapshot, recorded: Iterable[Decision], issued_since: Collection[str] = ()) -> Iterator[Problem]:
    due = {decision.id: decision for decision in decide(run)}
    for decision in recorded:
        expected = due.pop(decision.id, None)
        if expected is None or _grounds(expected) != _grounds(decision):
            yield unfounded(decision)
    for decision in due.values():
        if decision.id not in issued_since:
            yield Problem(
                "missing_decision", run.run_id, decision.data.seq, f"the {name_of(decision)} was never issued"
            )


def in_snapshot(run: Snapshot, stored: Snapshot | None) -> Iterator[Problem]:
    if stored is None or stored.last_seq < run.last_seq:
        yield Problem("stale_snapshot", run.run_id, run.last_seq, "the ledger has not folded this event")
    elif stored.last_seq == run.last_seq:  # Otherwise the run has moved on since its events were read.
        if stored.total_nano_usd != run.total_nano_usd:
            yield _differs(run, "its snapshot says", stored.total_nano_usd)
        elif replace(stored, position=run.position) != run:
            yield Problem("differing_snapshot", run.run_id, run.last_seq, "the snapshot is not the events' fold")


def in_cache(run_id: str, run: Snapshot | None, stored: Snapshot | None) -> Problem | None:
    """How a snapshot on the bus, or one that cannot be read, differs from a run that has not moved on."""
    if stored is None:
        return Problem("differing_snapshot", run_id, run.last_seq if run else None, "the snapshot cannot be read")
    if run is None or stored.last_seq > run.last_seq:
        return Problem("differing_snapshot", run_id, stored.last_seq, "the snapshot holds events that are not stored")
    if stored.position > run.position:
        return Problem("differing_snapshot", run_id, run.last_seq, "the snapshot's position is past its last event")
    return next(in_snapshot(run, stored), None)


def unfounded(decision: Decision) -> Problem:
    return Problem(
        "unfounded_decision",
        decision.subject,
        decision.data.seq,
        f"the events do not call for this {name_of(decision)}",
    )


def _differs(run: Snapshot, who: str, nano_usd: int) -> Problem:
    detail = f"the events give {exactly(run.total_nano_usd)}, but {who} {exactly(nano_usd)}"
    return Problem("differing_total", run.run_id, run.last_seq, detail)


def name_of(decision: Decision) -> str:
    if isinstance(decision, NoticeIssued):
        return f"{decision.data.level} notice"
    return f"abort ({decision.data.reason})"


def _grounds(decision: Decision) -> object:
    """All but the wording, which a release may change."""
    return replace(decision.data, text="") if isinstance(decision, NoticeIssued) else decision.data
