"""A dashboard's requests for the current state, and their answers. docs/topics.md describes them."""

from msgspec import Struct

from spendbus_events import subjects
from spendbus_events.budgets import Definition, PoolTaken
from spendbus_events.decisions import Decision, Scope
from spendbus_events.envelope import Data, Name, Versioned
from spendbus_events.snapshots import SnapshotTaken

RUN = f"{subjects.QUERY}.run"
RUNNING = f"{subjects.QUERY}.running"
BUDGETS = f"{subjects.QUERY}.budgets"


class Standing(Data, frozen=True, kw_only=True):
    definition: Definition
    scope: Scope
    """Its present generation and window."""


class BudgetStands(Versioned, frozen=True, kw_only=True, tag="spendbus.budget.current.v1"):
    """A budget as its changes so far define it. It is only ever an answer, and is not stored."""

    data: Standing


Current = SnapshotTaken | Decision | BudgetStands | PoolTaken


class Query(Struct, frozen=True, omit_defaults=True):
    """An empty body asks for the first page."""

    after: str = ""
    budget: Name | None = None


class Page(Struct, frozen=True):
    """While `next` is set, ask again with it as `after`. With an `error`, the page holds nothing."""

    events: list[Current]
    next: str | None = None
    error: str | None = None
