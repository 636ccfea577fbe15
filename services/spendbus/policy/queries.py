"""Answering dashboards' queries for the current state. Nothing here reads saved state."""

from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from spendbus.bus import lag, streams
from spendbus.bus.connection import Bus
from spendbus.errors import BusError
from spendbus.ledger import projector, store
from spendbus.policy import budget_log
from spendbus.policy.catalogue import Budget, thread_budget
from spendbus.policy.ladder import decide
from spendbus_events import codec, queries, subjects
from spendbus_events.budgets import THREAD, PoolTaken
from spendbus_events.envelope import sequence_of
from spendbus_events.queries import BudgetStands, Current, Page, Query, Standing
from spendbus_events.snapshots import SnapshotTaken

PAGE_BYTES = 256 * 1024
_READ_AT_ONCE = 50
_CATCH_UP_S = 3

Items = AsyncIterator[tuple[str, list[Current]]]
"""Events that stay on one page, in the order of their keys. A key is the cursor for what follows it."""


async def answer_queries(bus: Bus, log: budget_log.BudgetLog) -> None:
    """Each kind is answered one at a time, so that many dashboards cannot crowd out the decisions."""

    async def hear(items: Callable[[str, Query], Items], request: Any) -> None:
        if not request.reply:
            return
        try:
            query = msgspec.json.decode(request.data or b"{}", type=Query)
            answer = codec.encode(await _page(items(request.subject.rpartition(".")[2], query)))
            if len(answer) > bus.client.max_payload:
                raise BusError(f"an answer of {len(answer):,} bytes is over the server's max_payload; raise that")
        except (BusError, ValueError, RecursionError) as error:
            answer = codec.encode(Page([], error=str(error)[:500]))
        await bus.send(request.reply, answer)

    answers: dict[str, Callable[[str, Query], Items]] = {
        f"{queries.RUN}.*": lambda run_id, _: _runs(bus, [run_id] if subjects.is_run_id(run_id) else []),
        queries.RUNNING: lambda _, query: _running(bus, query),
        queries.BUDGETS: lambda _, query: _budgets(bus, log, query),
    }
    for subject, items in answers.items():
        await bus.subscribe(subject, partial(hear, items), queue="policy")


async def _page(items: Items) -> Page:
    events: list[Current] = []
    size, last_key = 0, None
    async for key, more in items:
        size += len(codec.encode(more))
        if events and size > PAGE_BYTES:
            return Page(events, last_key)
        events += more
        last_key = key
    return Page(events)


async def _runs(bus: Bus, run_ids: list[str], *, only_running: bool = False) -> Items:
    for first in range(0, len(run_ids), _READ_AT_ONCE):
        some = run_ids[first : first + _READ_AT_ONCE]
        for run_id, stored in zip(
            some, await bus.last(streams.SNAPSHOTS, list(map(subjects.snapshot, some))), strict=True
        ):
            if not stored:
                continue
            data = stored.data
            if not store.readable(run_id, data):
                if not (rebuilt := await store.snapshots_in(bus, [(run_id, data)])):
                    continue
                # It sorts just before the snapshot that the ledger will put in the place of this one.
                data = projector.snapshot_write(rebuilt[0], stored.position - 1).data
            event = msgspec.json.decode(data, type=SnapshotTaken)
            if event.data.state == "running" or not only_running:
                yield run_id, [event, *decide(event.data)]


async def _running(bus: Bus, query: Query) -> Items:
    # A run is listed only once the policy has seen its snapshot, which the asker may have missed.
    if not query.after and not await lag.reaches_end(bus, streams.consumers("policy"), _CATCH_UP_S):
        raise BusError("the policy service is behind the ledger; ask again")
    listed = await _subjects(bus, streams.RUNNING, f"{subjects.RUNNING}.*")
    run_ids = [run_id for each in listed if (run_id := each.rpartition(".")[2]) > query.after]
    async for item in _runs(bus, run_ids, only_running=True):
        yield item


async def _budgets(bus: Bus, log: budget_log.BudgetLog, query: Query) -> Items:
    budgets = dict((await log.refresh()).budgets)
    if query.budget == THREAD:  # Threads never end, so their pools are listed only on request.
        budgets[THREAD] = thread_budget(None, 0)
    after = query.after.partition(" ")[::2]
    for name, budget in sorted(budgets.items()):
        if name < after[0] or query.budget not in (None, name):
            continue
        stands = _stands(budget)
        if name > after[0] and name != THREAD:
            yield name, [stands]
        pools = await _subjects(bus, streams.POOLS, subjects.pools(stands.data.scope))
        pools = [each for each in pools if (name, each) > after]
        for first in range(0, len(pools), _READ_AT_ONCE):
            some = pools[first : first + _READ_AT_ONCE]
            for subject, stored in zip(some, await bus.last(streams.POOLS, some), strict=True):
                if stored:
                    yield f"{name} {subject}", [msgspec.json.decode(stored.data, type=PoolTaken)]


def _stands(budget: Budget) -> BudgetStands:
    now = datetime.now(UTC)
    scope = budget.terms(None, now.timestamp()).scope
    return BudgetStands(
        id=f"{budget.name}:current:{budget.revision}:{scope.start_s}",
        source=budget_log.SOURCE,
        subject=budget.name,
        time=now,
        sequence=sequence_of(budget.revision),
        data=Standing(definition=budget.definition, scope=scope),
    )


async def _subjects(bus: Bus, stream: str, pattern: str) -> list[str]:
    found: set[str] = set()
    offset = 0
    while True:
        info = await bus.api(f"STREAM.INFO.{stream}", {"subjects_filter": pattern, "offset": offset})
        found.update(listed := info["state"].get("subjects") or ())
        offset += len(listed)
        if not listed or offset >= info.get("total", 0):
            return sorted(found)
