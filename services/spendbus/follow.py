"""The current state and then its changes, by the recipe of docs/topics.md, with only a dashboard's rights."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from cachetools import LRUCache

from spendbus.bus.connection import Bus
from spendbus.errors import BusError
from spendbus.tasks import until_first_ends
from spendbus_events import codec, queries, subjects
from spendbus_events.budgets import THREAD, Change, PoolTaken
from spendbus_events.decisions import Decision, Scope
from spendbus_events.envelope import Envelope, Versioned
from spendbus_events.queries import BudgetStands, Current, Page, Query
from spendbus_events.snapshots import Snapshot, SnapshotTaken

_REMEMBERED = 100_000
_ENDED_KEPT = 50
_BACKLOG = 10_000
_REFRESH_S = 30
"""Asking again brings a budget's new window, and whatever a slow reader dropped."""


@dataclass(frozen=True)
class Interest:
    """What must all hold. Asking for runs or labels leaves budgets out, unless one is named."""

    runs: frozenset[str] = frozenset()
    labels: Mapping[str, str] = field(default_factory=dict)
    budget: str | None = None

    def in_budget(self, name: str) -> bool:
        return name == self.budget if self.budget else not (self.runs or self.labels)


class Follower:
    """It calls `show` once with each event of interest that is news."""

    def __init__(self, interest: Interest, show: Callable[[Envelope], None]) -> None:
        self.running: dict[str, Snapshot] = {}
        self.ended: LRUCache[str, Snapshot] = LRUCache(_ENDED_KEPT)
        self.budgets: dict[str, BudgetStands] = {}
        self.pools: LRUCache[Scope, PoolTaken] = LRUCache(_REMEMBERED)
        self.answered = False
        self._interest = interest
        self._show = show
        self._seen: LRUCache[object, str] = LRUCache(_REMEMBERED)

    async def follow(self, bus: Bus, caught_up: Callable[[], None]) -> None:
        """Until the connection is lost. It may be called again with a new one."""
        backlog: asyncio.Queue[bytes] = asyncio.Queue(_BACKLOG)

        async def hear(message: Any) -> None:
            await backlog.put(message.data)

        async def work() -> None:
            while True:
                await self._ask_budgets(bus)
                await self._ask_runs(bus)
                caught_up()
                refresh_at_s = time.monotonic() + _REFRESH_S
                while (left_s := refresh_at_s - time.monotonic()) > 0:
                    with suppress(TimeoutError, codec.Undecodable):
                        async with asyncio.timeout(left_s):
                            event = codec.decode(await backlog.get())
                        if self._take(event) and isinstance(event, Change):
                            break

        await bus.subscribe(f"{subjects.LIVE}.>", hear)
        await until_first_ends(work(), bus.closed.wait())

    async def _ask_budgets(self, bus: Bus) -> None:
        if self._interest.budget or not (self._interest.runs or self._interest.labels):
            events = [each async for each in _ask(bus, queries.BUDGETS, self._interest.budget)]
            self.budgets = {each.subject: each for each in events if isinstance(each, BudgetStands)}
            for event in events:
                self._take(event)

    async def _ask_runs(self, bus: Bus) -> None:
        unlisted = self.running.keys() | self._interest.runs
        if not self._interest.runs:
            async for event in _ask(bus, queries.RUNNING):
                unlisted.discard(event.subject)
                self._take(event)
        for run_id in sorted(unlisted):  # Among them those that ended while the connection was down.
            async for event in _ask(bus, f"{queries.RUN}.{run_id}"):
                self._take(event)

    def _take(self, event: Envelope) -> bool:
        self.answered = True
        if not self._wanted(event):
            return False
        key: object = event.id
        if isinstance(event, SnapshotTaken | PoolTaken):
            key = subjects.of(event)
        sequence = event.sequence if isinstance(event, Versioned) else ""
        if key in self._seen and self._seen[key] >= sequence:
            return False
        self._seen[key] = sequence
        if isinstance(event, SnapshotTaken):
            self.running.pop(event.subject, None)
            self.ended.pop(event.subject, None)
            (self.running if event.data.state == "running" else self.ended)[event.subject] = event.data
        elif isinstance(event, PoolTaken):
            self.pools[event.data.scope] = event
        self._show(event)
        return True

    def _wanted(self, event: Envelope) -> bool:
        if isinstance(event, SnapshotTaken):
            return self._wanted_run(event.data)
        if isinstance(event, Decision) and not event.data.budget:
            return event.subject in self.running or event.subject in self.ended
        return isinstance(event, Decision | Change | PoolTaken | BudgetStands) and self._interest.in_budget(
            event.subject
        )

    def _wanted_run(self, run: Snapshot) -> bool:
        interest, labels = self._interest, run.start.labels if run.start else {}
        if run.run_id in self.running:  # Even if its budget has changed since, it is followed to its end.
            return True
        if (interest.runs and run.run_id not in interest.runs) or not interest.labels.items() <= labels.items():
            return False
        if interest.budget == THREAD:
            return THREAD in labels
        if interest.budget:
            budget = self.budgets.get(interest.budget)
            return budget is not None and budget.data.definition.shape.match.items() <= labels.items()
        return True


async def _ask(bus: Bus, subject: str, budget: str | None = None) -> AsyncIterator[Current]:
    after: str | None = ""
    while after is not None:
        page = msgspec.json.decode(await bus.ask(subject, codec.encode(Query(after, budget))), type=Page)
        if page.error:
            raise BusError(f"{subject} failed: {page.error}")
        for event in page.events:
            yield event
        after = page.next
