"""How a run stands, for people and programs: the library's `outcome` and the commands' JSON."""

from datetime import datetime
from typing import cast

from msgspec import Struct

from spendbus.policy.ladder import decide
from spendbus_events.decisions import Level, NoticeIssued
from spendbus_events.money import to_usd
from spendbus_events.snapshots import RunState, Snapshot
from spendbus_events.usage import Tokens

_PUBLIC_MESSAGES: dict[str | None, str] = {
    "running": "The agent is working.",
    "completed": "The agent finished.",
    "failed": "The agent failed.",
    "cancelled": "The run was cancelled.",
    "timed_out": "The agent was stopped because it ran out of time.",
    "interrupted": "The run was interrupted.",
    "budget_exceeded": "The agent was stopped because it reached its cost budget.",
    "unpriced_model": "The agent was stopped because it used a model that has no price.",
    "operator": "An operator stopped the agent.",
    "bus_unavailable": "The agent was stopped because its budget could not be checked.",
    "sign_in_failed": "The agent could not sign in to its model provider.",
}


class TokenTotals(Struct, frozen=True):
    input: int
    output: int
    cache_write: int
    cache_read: int

    @classmethod
    def of(cls, tokens: Tokens) -> "TokenTotals":
        return cls(tokens.input, tokens.output, tokens.cache_write, tokens.cache_read)


class Outcome(Struct, frozen=True, kw_only=True):
    run_id: str
    state: RunState
    reason: str | None
    budget_exceeded: bool
    cost_usd: float
    """Priced spend. The bill may be higher if `incomplete` is set or `unpriced_models` is not empty."""
    budget_usd: float | None
    incomplete: bool
    notices: list[Level]
    unpriced_models: list[str]
    tokens: TokenTotals
    labels: dict[str, str]
    runtime: str | None
    session_id: str | None
    started_at: datetime
    duration_s: float
    saved_state: str | None
    error: str | None
    public_message: str
    """Safe to show to the agent's audience: it never holds an amount."""


def outcome_of(snapshot: Snapshot, saved_state: str | None) -> Outcome:
    start, end = snapshot.start, snapshot.end
    reason = end.reason if end else "runner_lost" if snapshot.lost else None
    return Outcome(
        run_id=snapshot.run_id,
        state=snapshot.state,
        reason=reason,
        budget_exceeded=reason == "budget_exceeded",
        cost_usd=to_usd(snapshot.total_nano_usd),
        budget_usd=to_usd(start.limits.budget_nano_usd) if start and start.origin != "imported" else None,
        incomplete=snapshot.incomplete,
        notices=_levels(snapshot),
        unpriced_models=snapshot.unpriced_models,
        tokens=TokenTotals.of(sum((entry.usage.tokens for entry in snapshot.entries.values()), Tokens())),
        labels=start.labels if start else {},
        runtime=start.runtime if start else None,
        session_id=snapshot.sessions[-1] if snapshot.sessions else start.session_id if start else None,
        started_at=snapshot.started_at,
        duration_s=round((snapshot.updated_at - snapshot.started_at).total_seconds(), 3),
        saved_state=saved_state,
        error=end.error if end else None,
        public_message=_PUBLIC_MESSAGES.get(reason) or _PUBLIC_MESSAGES[snapshot.state],
    )


def _levels(snapshot: Snapshot) -> list[Level]:
    own = [(each.data.seq, each.data.level) for each in decide(snapshot) if isinstance(each, NoticeIssued)]
    shared = [(moment.seq, cast(Level, moment.name)) for moment in snapshot.shared_notices]
    return [level for _, level in sorted(own + shared, key=lambda each: each[0])]
