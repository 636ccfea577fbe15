"""What another budget would have done to the recorded runs. Pure."""

from msgspec import Struct
from msgspec.structs import replace

from spendbus.audit.folding import Folded, trial_limits
from spendbus.policy.ladder import decide
from spendbus_events.decisions import Level, NoticeIssued
from spendbus_events.money import to_nano_usd, to_usd
from spendbus_events.runs import Start
from spendbus_events.snapshots import Moment, RunState, Snapshot


class Row(Struct, frozen=True):
    run_id: str
    state: RunState
    cost_usd: float
    notices: list[Level]
    stopped: bool
    stopped_at_seq: int | None
    saved_usd: float


class WhatIf(Struct, frozen=True):
    budget_usd: float
    warned: int
    """Runs that would have had a notice and gone on."""
    warned_completed: int
    stopped: int
    stopped_completed: int
    saved_usd: float
    rows: list[Row]


def what_if(folded: Folded) -> WhatIf | None:
    if not (budget := folded.trial_nano_usd):
        return None
    rows = [_row(folded.runs[run_id], reached, budget) for run_id, reached in folded.trial_reached.items()]
    rows.sort(key=lambda row: (-row.saved_usd, -row.cost_usd, row.run_id))
    warned = [row.state for row in rows if row.notices and not row.stopped]
    stopped = [row.state for row in rows if row.stopped]
    saved_usd = to_usd(sum(to_nano_usd(row.saved_usd) for row in rows))
    counts = (len(warned), warned.count("completed"), len(stopped), stopped.count("completed"))
    return WhatIf(to_usd(budget), *counts, saved_usd, rows)


def _row(run: Snapshot, reached: list[Moment], budget_nano_usd: int) -> Row:
    start = Start(limits=trial_limits(run, budget_nano_usd))
    decisions = decide(replace(run, start=start, reached=reached, unpriced=None, abort_request=None, gaps=[]))
    notices = [each.data.level for each in decisions if isinstance(each, NoticeIssued)]
    abort = next((each.data for each in decisions if not isinstance(each, NoticeIssued)), None)
    saved_nano_usd = max(0, run.total_nano_usd - abort.total_nano_usd) if abort else 0
    # An agent that finishes on the call that crosses the limit is not stopped.
    seq = abort.seq if abort and (saved_nano_usd or run.state != "completed") else None
    return Row(run.run_id, run.state, to_usd(run.total_nano_usd), notices, seq is not None, seq, to_usd(saved_nano_usd))
