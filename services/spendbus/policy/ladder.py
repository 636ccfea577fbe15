"""The ladder: what a run's snapshot calls for. Pure, and shared by the policy service, the runner and replay."""

from typing import Any

from spendbus_events.decisions import Abort, AbortIssued, AbortReason, Decision, Level, Notice, NoticeIssued
from spendbus_events.limits import Limits
from spendbus_events.snapshots import Moment, Snapshot

SOURCE = "spendbus/policy"

# One row for each of the limits' thresholds. The step after them, the hard limit, is the abort.
LADDER: dict[Level, str] = {
    "info": "Plan the remaining work with that in mind; {tool} saves your state.",
    "warning": "Save your state with {tool} soon.",
    "critical": "Save your state with {tool} now.",
    "exhausted": "Save your state with {tool} and wrap up. You are about to be stopped.",
}
LEVELS = list(LADDER)


def notice_text(level: Level, percent: int, tool: str = "task_update") -> str:
    advice = LADDER[level].format(tool=tool or "a short summary")
    return f"COST BUDGET {level.upper()}: {percent}% of the budget is spent. {advice}"


def inactive_text(model: str | None) -> str:
    return f"COST BUDGET INACTIVE: the model {model!r} has no price, so its usage does not count."


def decide(snapshot: Snapshot) -> list[Decision]:
    """Every decision that the run has called for so far, in order."""
    decisions: list[Decision] = []
    limits = snapshot.start.limits if snapshot.start else Limits()
    if snapshot.start and (snapshot.reached or snapshot.unpriced) and snapshot.start.origin != "imported":
        decisions += _on_spend(snapshot, limits, snapshot.start.state_tool)
        decisions += _on_unpriced(snapshot, limits)
        # The missing events may change which notice is due, but hardly that the money is gone.
        sure_until_seq = snapshot.gaps[0][0] if snapshot.gaps else snapshot.last_seq
        decisions = [each for each in decisions if isinstance(each, AbortIssued) or each.data.seq <= sure_until_seq]
        decisions.sort(key=lambda decision: decision.data.seq)
    if request := snapshot.abort_request:
        decisions.append(_abort(snapshot, request, limits, "operator", by=request.name, observe=False))
    return decisions


def _on_spend(snapshot: Snapshot, limits: Limits, tool: str) -> list[Decision]:
    highest_step = {moment: step for step, moment in enumerate(snapshot.reached)}
    decisions: list[Decision] = []
    for moment, step in highest_step.items():
        if step == len(LEVELS):
            decisions.append(_abort(snapshot, moment, limits, "budget_exceeded"))
        else:
            level, percent = LEVELS[step], limits.thresholds_percent[step]
            text = notice_text(level, percent, tool)
            decisions.append(_notice(snapshot, moment, limits, level, text=text, percent=percent))
    return decisions


def _on_unpriced(snapshot: Snapshot, limits: Limits) -> list[Decision]:
    if not (moment := snapshot.unpriced):
        return []
    notice = _notice(snapshot, moment, limits, "inactive", text=inactive_text(moment.name), model=moment.name)
    if limits.on_unpriced == "continue":
        return [notice]
    return [notice, _abort(snapshot, moment, limits, "unpriced_model", model=moment.name)]


def _notice(snapshot: Snapshot, moment: Moment, limits: Limits, level: Level, **more: Any) -> NoticeIssued:
    data = Notice(level=level, **_grounds(moment, limits) | more)
    run_id = snapshot.run_id
    return NoticeIssued(id=f"{run_id}:{level}", source=SOURCE, subject=run_id, time=moment.time, data=data)


def _abort(snapshot: Snapshot, moment: Moment, limits: Limits, reason: AbortReason, **more: Any) -> AbortIssued:
    data = Abort(reason=reason, **_grounds(moment, limits) | more)
    run_id = snapshot.run_id
    return AbortIssued(id=f"{run_id}:{reason}", source=SOURCE, subject=run_id, time=moment.time, data=data)


def _grounds(moment: Moment, limits: Limits) -> dict[str, Any]:
    return {
        "total_nano_usd": moment.total_nano_usd,
        "limit_nano_usd": limits.budget_nano_usd,
        "seq": moment.seq,
        "observe": limits.observe,
    }
