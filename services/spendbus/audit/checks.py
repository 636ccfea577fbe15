"""What replay checks of one run. Pure."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from spendbus.policy.ladder import decide
from spendbus_events.decisions import Decision, NoticeIssued
from spendbus_events.money import to_usd
from spendbus_events.snapshots import Snapshot


class Problem(Struct, frozen=True):
    kind: str
    run_id: str | None
    seq: int | None
    detail: str


def in_events(run: Snapshot) -> Iterator[Problem]:
    for first, last in run.gaps:
        missing = f"event {first} is" if first == last else f"events {first} to {last} are"
        yield Problem("gap", run.run_id, first, f"{missing} missing")
    for conflict in run.conflicts:
        yield Problem("conflict", run.run_id, conflict.seq, conflict.what)
    if run.end and run.end.cost_nano_usd not in (None, run.total_nano_usd):
        yield _differs(run, "its runner counted", run.end.cost_nano_usd or 0)


def in_decisions(run: Snapshot, recorded: Iterable[Decision]) -> Iterator[Problem]:
    due = {decision.id: decision for decision in decide(run)}
    for decision in recorded:
        expected = due.pop(decision.id, None)
        if expected is None or _grounds(expected) != _grounds(decision):
            yield unfounded(decision)
    for decision in due.values():
        yield Problem("missing_decision", run.run_id, decision.data.seq, f"the {_name(decision)} was never issued")


def in_snapshot(run: Snapshot, stored: Snapshot | None) -> Iterator[Problem]:
    if stored is None or stored.last_seq < run.last_seq:
        yield Problem("stale_snapshot", run.run_id, run.last_seq, "the ledger has not folded this event")
    elif stored.last_seq == run.last_seq:  # Otherwise the run has moved on since its events were read.
        if stored.total_nano_usd != run.total_nano_usd:
            yield _differs(run, "its snapshot says", stored.total_nano_usd)
        elif replace(stored, position=run.position) != run:
            yield Problem("differing_snapshot", run.run_id, run.last_seq, "the snapshot is not the events' fold")


def unfounded(decision: Decision) -> Problem:
    return Problem(
        "unfounded_decision", decision.subject, decision.data.seq, f"the events do not call for this {_name(decision)}"
    )


def _differs(run: Snapshot, who: str, nano_usd: int) -> Problem:
    detail = f"the events give ${to_usd(run.total_nano_usd):.9f}, but {who} ${to_usd(nano_usd):.9f}"
    return Problem("differing_total", run.run_id, run.last_seq, detail)


def _name(decision: Decision) -> str:
    if isinstance(decision, NoticeIssued):
        return f"{decision.data.level} notice"
    return f"abort ({decision.data.reason})"


def _grounds(decision: Decision) -> object:
    """All but the wording, which a release may change."""
    return replace(decision.data, text="") if isinstance(decision, NoticeIssued) else decision.data
