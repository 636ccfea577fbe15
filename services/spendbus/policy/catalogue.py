"""The budgets as their log defines them, and which of their pools a run counts against. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from spendbus.ledger.spend import cost_rises
from spendbus.policy.windows import window_at
from spendbus_events.budgets import (
    THREAD,
    BudgetOpened,
    BudgetOverridden,
    BudgetRemoved,
    BudgetSet,
    Change,
    Definition,
    Shape,
)
from spendbus_events.decisions import Scope
from spendbus_events.limits import Limits
from spendbus_events.snapshots import Snapshot


class Terms(NamedTuple):
    """What holds in one pool. Without limits it only counts."""

    scope: Scope
    limits: Limits | None
    revision: int
    open: bool = True
    paused: bool = False

    @property
    def enforced(self) -> bool:
        return self.limits is not None and not self.limits.observe


class Part(NamedTuple):
    """What one run has spent in one pool."""

    terms: Terms
    spent_nano_usd: int
    unpriced_model: str | None
    history: bool
    """The run had ended before the budget was made, so it is in the opening balance."""
    stale: bool = False
    """The snapshot is from before the budget was made, and the run may have ended by then too. Only the opening scan,
    which waits for the ledger, can tell; if anything else counted it, the run could be in the pool twice."""


@dataclass
class Budget:
    name: str
    definition: Definition
    generation: int
    made_at_s: float
    after_position: int
    revision: int
    open: bool = False
    overrides: dict[str, int] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.definition.shape

    def terms(self, value: str | None, at_s: float) -> Terms:
        start_s, end_s = window_at(at_s, self.shape.window, self.shape.tz)
        scope = Scope(name=self.name, generation=self.generation, value=value, start_s=start_s, end_s=end_s)
        limits = self.definition.limits
        if value is not None and value in self.overrides:
            limits = replace(limits, budget_nano_usd=self.overrides[value])
        return Terms(scope, limits, self.revision, self.open, self.definition.paused)

    def terms_for(self, labels: Mapping[str, str], at_s: float) -> Terms:
        return self.terms(labels.get(self.shape.per) if self.shape.per else None, at_s)

    def parts(self, run: Snapshot) -> Iterator[Part]:
        """One for each window that the run was in, but for those that were over when the budget was made."""
        assert run.start
        spent: dict[int, int] = defaultdict(int)
        unpriced: dict[int, str] = {}
        window, tz = self.shape.window, self.shape.tz
        spent[window_at(run.updated_at.timestamp(), window, tz)[0]] = 0
        for entry in run.entries.values():
            for at_s, nano_usd in cost_rises(entry):
                spent[start_s := window_at(at_s, window, tz)[0]] += nano_usd
                if entry.usage.cost_source == "unknown":
                    unpriced[start_s] = entry.usage.model
        earlier = run.position <= self.after_position
        history, stale = earlier and run.end is not None, earlier and run.end is None
        for start_s, nano_usd in spent.items():
            terms = self.terms_for(run.start.labels, start_s)
            if terms.scope.end_s is None or terms.scope.end_s > self.made_at_s:
                yield Part(terms, nano_usd, unpriced.get(start_s), history, stale)


class Catalogue:
    def __init__(self) -> None:
        self.revision = 0
        self.budgets: dict[str, Budget] = {}
        # By one pair of its match, so that finding a run's budgets does not depend on how many there are.
        self._index: dict[tuple[str, str] | None, dict[str, Budget]] = defaultdict(dict)
        self._indexed_by: dict[str, tuple[str, str] | None] = {}

    def evolve(self, change: Change) -> None:
        if change.revision <= self.revision:
            return
        self.revision, name = change.revision, change.subject
        budget = self.budgets.get(name)
        if isinstance(change, BudgetSet):
            if budget is None or budget.shape != change.data.shape:
                budget = self._reshape(change, budget)
            budget.definition = change.data
        elif budget is None:
            return
        elif isinstance(change, BudgetRemoved):
            self._remove(name)
        elif isinstance(change, BudgetOpened):
            budget.open |= change.data.generation == budget.generation
        elif isinstance(change, BudgetOverridden):
            budget.overrides.pop(change.data.value, None)
            if change.data.limit_nano_usd:
                budget.overrides[change.data.value] = change.data.limit_nano_usd
        budget.revision = change.revision

    def matching(self, labels: Mapping[str, str]) -> list[Budget]:
        """In one fixed order, in which every run takes its leases."""
        candidates = (budget for pair in (None, *labels.items()) for budget in self._index.get(pair, {}).values())
        found = [budget for budget in candidates if budget.shape.match.items() <= labels.items()]
        return sorted(found, key=lambda budget: budget.generation)

    def of_run(self, run: Snapshot) -> list[Budget]:
        """A thread's spend is always counted, since a later run may bring a cap."""
        if not run.start or run.start.origin == "imported":
            return []
        budgets = self.matching(run.start.labels) if self.budgets else []
        if THREAD in run.start.labels:
            budgets.append(thread_budget(run.start.thread_cap_nano_usd, run.started_at.timestamp()))
        return budgets

    def _reshape(self, change: BudgetSet, earlier: Budget | None) -> Budget:
        name, data = change.subject, change.data
        budget = Budget(name, data, change.revision, change.time.timestamp(), data.after_position, change.revision)
        if earlier:
            self._remove(name)
            budget.overrides = earlier.overrides if earlier.shape.per == data.shape.per else {}
        pair = min(data.shape.match.items(), key=lambda each: len(self._index.get(each, ())), default=None)
        self.budgets[name] = self._index[pair][name] = budget
        self._indexed_by[name] = pair
        return budget

    def _remove(self, name: str) -> None:
        del self.budgets[name], self._index[self._indexed_by.pop(name)][name]


class _Uncapped(Budget):
    def terms(self, value: str | None, at_s: float) -> Terms:
        return super().terms(value, at_s)._replace(limits=None, revision=0)


def thread_budget(cap_nano_usd: int | None, started_at_s: float) -> Budget:
    """Each run brings the cap with it, and that of the latest to start holds."""
    definition = Definition(shape=Shape(per=THREAD), limits=Limits(budget_nano_usd=cap_nano_usd or 1))
    kind = Budget if cap_nano_usd else _Uncapped
    return kind(THREAD, definition, 0, made_at_s=0, after_position=-1, revision=round(started_at_s * 1e6), open=True)
