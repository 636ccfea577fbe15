"""Snapshots are counted into shared budgets apart from the deciding, so that no run's abort waits for a pool."""

import asyncio
from itertools import islice

from spendbus.bus import pull
from spendbus.policy.shared import Shared
from spendbus_events.snapshots import Snapshot

_AT_ONCE = 256
_BETWEEN_COUNTS_S = 0.02


class Counting:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._runs: dict[str, Snapshot] = {}
        self._deliveries: dict[str, dict[int, pull.Delivery]] = {}
        self._arrived = asyncio.Event()

    def add(self, runs: list[Snapshot], deliveries: list[pull.Delivery]) -> None:
        for run in runs:
            if run.position >= self._runs.get(run.run_id, run).position:
                self._runs[run.run_id] = run
        for delivery in deliveries:
            self._deliveries.setdefault(delivery.subject.rpartition(".")[2], {})[delivery.position] = delivery
        self._shared.bus.unfinished.add(self)
        self._arrived.set()

    async def run(self) -> None:
        bus = self._shared.bus
        while await self._arrived.wait():
            self._arrived.clear()
            run_ids = list(islice(self._deliveries, _AT_ONCE))
            deliveries = [each for run_id in run_ids for each in self._deliveries.pop(run_id).values()]
            await self._shared.count([self._runs.pop(run_id) for run_id in run_ids if run_id in self._runs])
            await pull.acknowledge(bus, deliveries)
            if self._deliveries:
                self._arrived.set()
            else:
                bus.unfinished.discard(self)
            if len(run_ids) < _AT_ONCE:
                await asyncio.sleep(_BETWEEN_COUNTS_S)
