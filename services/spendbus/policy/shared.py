"""Counting runs' snapshots into the pools of shared budgets."""

import asyncio
from collections.abc import Sequence
from functools import partial

from spendbus.bus.connection import Bus
from spendbus.policy.budget_log import BudgetLog
from spendbus.policy.catalogue import Part
from spendbus.policy.pool import count
from spendbus.policy.pool_store import PoolStore
from spendbus_events.snapshots import Snapshot


class Shared:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.log = BudgetLog(bus)
        self.pools = PoolStore(bus)

    async def count(self, runs: Sequence[Snapshot]) -> None:
        # Read after the snapshots: one stored after a budget was made is counted here, and an earlier one as it opens.
        catalogue = await self.log.refresh()
        parts = [(run, part) for run in runs for budget in catalogue.of_run(run) for part in budget.parts(run)]
        await self.count_parts([(run, part) for run, part in parts if not part.stale])

    async def count_parts(self, parts: Sequence[tuple[Snapshot, Part]]) -> None:
        edits = [
            self.pools.edit(part.terms, [run.run_id], partial(count, run=run, part=part))
            for run, part in parts
            if not part.history and (run.last_seq > 1 or run.state != "running")
        ]
        await asyncio.gather(*edits)
