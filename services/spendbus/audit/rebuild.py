"""Making snapshots and pools anew. Each write is a compare-and-set, so the services can go on working."""

import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from spendbus.audit.budget_checks import Account, step_of, step_reached
from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Refused, Write
from spendbus.errors import UnknownRun
from spendbus.ledger import store
from spendbus.ledger.projector import snapshot_write
from spendbus.policy import pool_store
from spendbus.policy.pool import FOR_AGENTS_FROM, count, for_agents, judge, open_with
from spendbus_events import subjects
from spendbus_events.budgets import Pool, Share
from spendbus_events.decisions import NoticeIssued
from spendbus_events.snapshots import Snapshot

_AT_ONCE = 200


class StoredPool(NamedTuple):
    position: int
    pool: Pool | None
    """None if it cannot be read."""


NO_POOL = StoredPool(0, None)


class Stale(NamedTuple):
    runs: dict[str, Snapshot]
    snapshots: dict[str, int | None]
    """The position of each wrong snapshot: 0 if it is missing, and None if its run has moved on."""
    pools: list[tuple[Account, StoredPool]]


class Rebuilt(msgspec.Struct, frozen=True):
    snapshots: int
    pools: int


async def stored_pools(bus: Bus) -> dict[str, StoredPool]:
    """By subject."""
    pools = {}
    async for batch in pull.read(bus, streams.POOLS, f"{subjects.POOLS}.>"):
        for delivery in batch:
            pool = None
            with suppress(ValueError, RecursionError):
                pool = pool_store.pool_in(delivery.data)
            pools[delivery.subject] = StoredPool(delivery.position, pool)
    return pools


async def rebuild(bus: Bus, stale: Stale) -> Rebuilt:
    # Pools first: counting a new snapshot into a missing pool would number its decisions from 1 again.
    pools = sum([await _mend_pool(bus, stale.runs, account, stored) for account, stored in stale.pools])
    still = [(run_id, at) for run_id, at in stale.snapshots.items() if at is not None and run_id in stale.runs]
    written = await _append(bus, [snapshot_write(stale.runs[run_id], at) for run_id, at in still])
    done = {run_id for (run_id, _), position in zip(still, written, strict=True) if position}
    for run_id in stale.snapshots.keys() - done:
        await _refold(bus, run_id)
    return Rebuilt(len(stale.snapshots), pools)


async def _refold(bus: Bus, run_id: str) -> None:
    while True:
        # Read before the events, so that what is written is never behind what it replaces.
        [stored] = await bus.last(streams.SNAPSHOTS, [subjects.snapshot(run_id)])
        try:
            run = await store.refolded(bus, run_id)
        except UnknownRun:
            if stored:
                with suppress(Refused):  # It has been replaced meanwhile.
                    await bus.api(f"STREAM.MSG.DELETE.{streams.SNAPSHOTS}", {"seq": stored.position, "no_erase": True})
            return
        if await bus.append([snapshot_write(run, stored.position if stored else 0)]) != [None]:
            return


async def _mend_pool(bus: Bus, runs: dict[str, Snapshot], account: Account, stored: StoredPool) -> bool:
    scope, pool = account.scope, _recounted(runs, account, stored.pool)
    filed = {run_id: pool.shares.pop(run_id) for run_id in list(pool.shares) if runs.get(run_id) and runs[run_id].end}
    receipts = [Write(subjects.receipt(scope, run_id), msgspec.json.encode(share)) for run_id, share in filed.items()]
    await _append(bus, receipts)
    judge(pool, time.time())
    [written] = await bus.append([pool_store.pool_write(pool, stored.position)])
    if written:
        await pool_store.send_decisions(bus, pool)
    return written is not None


def _recounted(runs: dict[str, Snapshot], account: Account, before: Pool | None) -> Pool:
    pool = Pool(account.scope, 0)
    for run_id, share in (before.shares if before else {}).items():
        pool.shares[run_id] = Share(request=share.request, lease=share.lease, wait=share.wait)
    open_with(pool, sum(part.spent_nano_usd for part in account.parts.values() if part.history))
    for run_id, part in account.parts.items():
        if not part.history:
            count(pool, runs[run_id], part)
    if account.settings:
        end_s = account.scope.end_s or float("inf")
        held = [setting for setting in account.settings if setting.at_s < end_s] or account.settings
        pool.revision, _, pool.limits = held[-1]
        _recall_decisions(pool, account)
    return pool


def _recall_decisions(pool: Pool, account: Account) -> None:
    """The ladder goes on from the decisions that are stored, so none is made twice."""
    assert pool.limits
    reached = step_reached(pool.limits, pool.spent_nano_usd)
    by_step: dict[int, NoticeIssued] = {}
    for decision in account.decisions:
        assert decision.data.budget
        pool.decided = decision.data.seq
        if (step := step_of(decision)) is not None:
            pool.steps_reached = min(step, reached) + 1
        if isinstance(decision, NoticeIssued):
            pool.levels.append(decision.data.level)
            if step is not None and FOR_AGENTS_FROM <= step <= reached:
                by_step[step] = for_agents(decision)
    pool.for_agents = list(by_step.values())


async def _append(bus: Bus, writes: list[Write]) -> list[int | None]:
    return [each for at in range(0, len(writes), _AT_ONCE) for each in await bus.append(writes[at : at + _AT_ONCE])]
