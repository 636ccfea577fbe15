"""How a shared budget stands in its present window."""

import time
from datetime import UTC, datetime

from msgspec import Struct

from spendbus.bus.connection import Bus
from spendbus.errors import SettingsError
from spendbus.policy import pool_store
from spendbus.policy.catalogue import Budget, Terms, thread_budget
from spendbus.policy.pool import adopt, judge
from spendbus_events.budgets import Pool
from spendbus_events.decisions import Level
from spendbus_events.money import to_usd


class Copy(Struct, frozen=True):
    value: str | None
    limit_usd: float
    spent_usd: float
    notices: list[Level]


class BudgetStatus(Struct, frozen=True, kw_only=True):
    name: str
    value: str | None
    limit_usd: float
    """For each copy, where the budget has copies."""
    spent_usd: float
    """Over all copies."""
    notices: list[Level]
    started_at: datetime | None
    resets_at: datetime | None
    match: dict[str, str]
    per: str | None
    window: str | None
    tz: str
    grace_percent: int
    observe: bool
    on_unpriced: str
    paused: bool
    copies: list[Copy]
    """The nearest to its limit first."""


async def status_of(bus: Bus, budget: Budget, value: str | None = None) -> BudgetStatus:
    scope = budget.terms(value, time.time()).scope
    whole = budget.shape.per is not None and value is None
    return status_in(
        budget, value, await (pool_store.read_copies(bus, scope) if whole else pool_store.read(bus, [scope]))
    )


async def thread_pool(bus: Bus, thread: str) -> Pool:
    [pool] = await pool_store.read(bus, [thread_budget(None, 0).terms(thread, 0).scope])
    return pool


async def thread_status(bus: Bus, thread: str) -> BudgetStatus:
    pool = await thread_pool(bus, thread)
    if not pool.limits:
        raise SettingsError(f"no run has had the thread {thread!r} with CHAT_THREAD_MAX_COST_USD set")
    return status_in(thread_budget(pool.limits.budget_nano_usd, 0), thread, [pool])


def status_in(budget: Budget, value: str | None, pools: list[Pool]) -> BudgetStatus:
    now_s, shape = time.time(), budget.shape
    scope, limits, *_ = budget.terms(value, now_s)
    assert limits
    by_value = {pool.scope.value: pool for pool in pools}
    whole = shape.per is not None and value is None
    values = by_value.keys() | (budget.overrides.keys() if whole else ())
    copies = [_copy(budget.terms(each, now_s), by_value.get(each), now_s) for each in values]
    copies.sort(key=lambda copy: (-copy.spent_usd / copy.limit_usd, copy.value or ""))
    return BudgetStatus(
        name=budget.name,
        value=value,
        limit_usd=to_usd(limits.budget_nano_usd),
        spent_usd=to_usd(sum(pool.spent_nano_usd for pool in pools)),
        notices=copies[0].notices if copies else [],
        started_at=datetime.fromtimestamp(scope.start_s, UTC) if scope.end_s else None,
        resets_at=datetime.fromtimestamp(scope.end_s, UTC) if scope.end_s else None,
        match=shape.match,
        per=shape.per,
        window=shape.window,
        tz=shape.tz,
        grace_percent=limits.grace_percent,
        observe=limits.observe,
        on_unpriced=limits.on_unpriced,
        paused=budget.definition.paused,
        copies=copies if whole else [],
    )


def _copy(terms: Terms, pool: Pool | None, now_s: float) -> Copy:
    """Judged as the policy service is about to, so that a change shows its effect at once."""
    assert terms.limits
    pool = pool or Pool(terms.scope, 0)
    adopt(pool, terms, now_s)
    if terms.open:
        judge(pool, now_s)
    return Copy(terms.scope.value, to_usd(terms.limits.budget_nano_usd), to_usd(pool.spent_nano_usd), pool.levels)
