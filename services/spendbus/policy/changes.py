"""Acting on a changed budget: count what was spent before it was made, judge its pools again, and tell the runners."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime
from functools import partial

from spendbus.bus import lag, pull, streams
from spendbus.bus.connection import Bus
from spendbus.ledger import store
from spendbus.ledger.intake import MAX_AHEAD_S
from spendbus.policy import pool_store
from spendbus.policy.catalogue import Budget, Terms
from spendbus.policy.ladder import SOURCE
from spendbus.policy.pool import open_with
from spendbus.policy.shared import Shared
from spendbus_events import codec, subjects
from spendbus_events.budgets import BudgetOpened, BudgetOverridden, Opening

_AT_ONCE = 500
_BETWEEN_NUDGES_S = 0.02


async def nudge_on_changes(bus: Bus) -> None:
    """Apart from `follow_changes`, which may be busy with a scan. A runner that misses it finds out with its pulse."""
    changed = asyncio.Event()

    async def hear(_: object) -> None:
        changed.set()

    await bus.subscribe(f"{subjects.LIVE}.budgets", hear, queue="policy")
    while await changed.wait():
        changed.clear()
        await bus.send(f"{subjects.NUDGE}.all")
        await asyncio.sleep(_BETWEEN_NUDGES_S)


async def follow_changes(shared: Shared) -> None:
    bus = shared.bus
    async for batch in pull.consume(bus, streams.BUDGETS, streams.CHANGES):
        budgets = (await shared.log.refresh()).budgets
        changes = [change for delivery in batch if (change := codec.readable(delivery.data))]
        if any(not budgets[name].open for name in {each.subject for each in changes} & budgets.keys()):
            # Those of later batches too, or a bulk load would scan the snapshots once for each batch.
            await _open(shared, [budget for budget in budgets.values() if not budget.open])
        whole = {change.subject for change in changes if not isinstance(change, BudgetOverridden)}
        for name in whole:
            if budget := budgets.get(name):
                await _judge_all(shared, budget)
        for change in changes:
            if isinstance(change, BudgetOverridden) and change.subject not in whole and change.subject in budgets:
                await _judge(shared, [budgets[change.subject].terms(change.data.value, time.time())])
        await pull.acknowledge(bus, batch)


async def _open(shared: Shared, budgets: list[Budget]) -> None:
    """One scan of the snapshots serves them all. It may be repeated, or run on two replicas, to the same end."""
    bus, generations = shared.bus, {budget.generation for budget in budgets}
    while not await lag.is_past(bus, "ledger", max(budget.after_position for budget in budgets)):
        await asyncio.sleep(0.05)
    first_s = min(budget.terms(None, budget.made_at_s).scope.start_s for budget in budgets)
    since = datetime.fromtimestamp(max(0, first_s - MAX_AHEAD_S), UTC)
    openings: Counter[Terms] = Counter()
    summed: set[tuple[str, Terms]] = set()
    async for batch in pull.read(bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*", since=since):
        runs = await store.snapshots_in(bus, [(delivery.subject, delivery.data) for delivery in batch])
        parts = [
            (run, part)
            for run in runs
            for budget in shared.log.catalogue.of_run(run)
            if budget.generation in generations
            for part in budget.parts(run)
        ]
        for run, part in parts:
            # By scope alone, since the limit may change during the scan. A rewritten snapshot comes round again.
            bare = Terms(part.terms.scope, None, 0, open=False)
            if part.history and (run.run_id, bare) not in summed:
                summed.add((run.run_id, bare))
                openings[bare] += part.spent_nano_usd
        await shared.count_parts(parts)
    balances = list(openings.items())
    for at in range(0, len(balances), _AT_ONCE):
        await asyncio.gather(
            *(
                shared.pools.edit(terms, [], partial(open_with, opening_nano_usd=nano_usd))
                for terms, nano_usd in balances[at : at + _AT_ONCE]
            )
        )
    for budget in budgets:
        await shared.log.append(BudgetOpened, budget.name, SOURCE, partial(_opening, budget))


def _opening(budget: Budget, _: object) -> Opening:
    return Opening(budget.generation)


async def _judge_all(shared: Shared, budget: Budget) -> None:
    now_s = time.time()
    scope = budget.terms(None, now_s).scope
    read = pool_store.read_copies(shared.bus, scope) if budget.shape.per else pool_store.read(shared.bus, [scope])
    stale = [pool for pool in await read if pool.spent_nano_usd and pool.revision < budget.revision]
    for at in range(0, len(stale), _AT_ONCE):
        await _judge(shared, [budget.terms(pool.scope.value, now_s) for pool in stale[at : at + _AT_ONCE]])


async def _judge(shared: Shared, all_terms: list[Terms]) -> None:
    """Every write of a pool takes the newest limits and judges it."""
    await asyncio.gather(*(shared.pools.edit(terms, [], lambda _: None) for terms in all_terms))
