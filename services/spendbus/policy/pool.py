"""A pool's count and its ladder. Pure; each function changes the pool that it is given."""

from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from spendbus.policy.catalogue import Part, Terms
from spendbus.policy.ladder import LEVELS, SOURCE, inactive_text, notice_text
from spendbus_events import subjects
from spendbus_events.budgets import Pool, Share
from spendbus_events.decisions import Abort, AbortIssued, Basis, Level, Notice, NoticeIssued
from spendbus_events.snapshots import Snapshot

FOR_AGENTS_FROM = LEVELS.index("critical")
_AFTER_EVERY_CLAIM = 2**53


def adopt(pool: Pool, terms: Terms, now_s: float) -> None:
    """Take newer limits. A window that is over keeps those that it ended with."""
    over = pool.scope.end_s is not None and pool.scope.end_s <= now_s
    if terms.limits and terms.revision > pool.revision and not (over and pool.limits):
        pool.limits, pool.revision = terms.limits, terms.revision
        _rearm(pool)  # Now, or a level that the next count crosses would pass for one already reached.


def count(pool: Pool, run: Snapshot, part: Part) -> None:
    """Take in a run's snapshot, in any order and any number of times. Its receipt must be among the shares first."""
    share = pool.shares.setdefault(run.run_id, Share())
    if run.position < share.position:
        return
    if part.spent_nano_usd != share.spent_nano_usd or run.end:
        pool.spent_nano_usd += part.spent_nano_usd - share.spent_nano_usd
        share.spent_nano_usd, share.seq, share.position = part.spent_nano_usd, run.last_seq, run.position
    pool.unpriced_model = pool.unpriced_model or part.unpriced_model
    share.done = run.state != "running"
    if run.end:  # Its last event is counted, so nothing is left for a lease to cover.
        share.lease = share.wait = None
        share.request = _AFTER_EVERY_CLAIM


def open_with(pool: Pool, opening_nano_usd: int) -> None:
    pool.spent_nano_usd += opening_nano_usd - pool.opening_nano_usd
    pool.opening_nano_usd = opening_nano_usd


def judge(pool: Pool, now_s: float) -> None:
    """Add to `unsent` what the total calls for."""
    if not (limits := pool.limits):
        return
    if pool.unpriced_model and "inactive" not in pool.levels:
        _notify(pool, now_s, "inactive", text=inactive_text(pool.unpriced_model), model=pool.unpriced_model)
    step = limits.steps_reached(pool.spent_nano_usd) - 1
    if step < pool.steps_reached:
        return
    pool.steps_reached = step + 1
    if step == len(LEVELS):
        data = Abort(reason="budget_exceeded", **_grounds(pool))
        pool.unsent.append(AbortIssued(**_envelope(pool, now_s), data=data))
    else:
        percent = limits.thresholds_percent[step]
        notice = _notify(pool, now_s, LEVELS[step], text=notice_text(LEVELS[step], percent), percent=percent)
        if step >= FOR_AGENTS_FROM:
            pool.for_agents.append(for_agents(notice))


def for_agents(notice: NoticeIssued) -> NoticeIssued:
    """Without other runs' spend. It is handed out only while the budget is enforced, whatever held when it was made."""
    assert notice.data.budget
    basis = replace(notice.data.budget, runs={}, earlier_nano_usd=0)
    return replace(notice, data=replace(notice.data, budget=basis, observe=False))


def _rearm(pool: Pool) -> None:
    """A raised limit arms the levels above the spend again."""
    assert pool.limits
    pool.steps_reached = min(pool.steps_reached, pool.limits.steps_reached(pool.spent_nano_usd))
    pool.for_agents = [notice for notice in pool.for_agents if LEVELS.index(notice.data.level) < pool.steps_reached]


def _notify(pool: Pool, now_s: float, level: Level, **more: Any) -> NoticeIssued:
    data = Notice(level=level, **_grounds(pool), **more)
    pool.unsent.append(notice := NoticeIssued(**_envelope(pool, now_s), data=data))
    pool.levels.append(level)
    return notice


def _grounds(pool: Pool) -> dict[str, Any]:
    assert pool.limits
    pool.decided += 1
    runs = {run_id: (share.seq, share.spent_nano_usd) for run_id, share in pool.shares.items() if share.spent_nano_usd}
    earlier_nano_usd = pool.spent_nano_usd - sum(spent for _, spent in runs.values())
    return {
        "total_nano_usd": pool.spent_nano_usd,
        "limit_nano_usd": pool.limits.budget_nano_usd,
        "seq": pool.decided,
        "observe": pool.limits.observe,
        "budget": Basis(scope=pool.scope, revision=pool.revision, runs=runs, earlier_nano_usd=earlier_nano_usd),
    }


def _envelope(pool: Pool, now_s: float) -> dict[str, Any]:
    name = pool.scope.name
    event_id = f"{name}:{subjects.scope_key(pool.scope)}:{pool.decided}"
    return {"id": event_id, "source": SOURCE, "subject": name, "time": datetime.fromtimestamp(now_s, UTC)}
