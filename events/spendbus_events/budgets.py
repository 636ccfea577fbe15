"""Shared budgets: the log of their definitions, and what each copy has spent in one window."""

from typing import Literal

from msgspec import Struct, field

from spendbus_events.decisions import Decision, Level, NoticeIssued, Scope
from spendbus_events.envelope import Count, Data, Envelope, Labels, Name, Versioned
from spendbus_events.limits import Limit, Limits

Period = Literal["day", "week", "month"]

THREAD = "thread"
"""The label that --thread sets, and the name of the budget that a thread's runs share."""


class Shape(Data, frozen=True, kw_only=True):
    """Which spend a budget counts. A budget whose shape changes is counted anew."""

    match: Labels = field(default_factory=dict)
    per: Name | None = None
    window: Period | None = None
    tz: Name = "UTC"


class Definition(Data, frozen=True, kw_only=True):
    shape: Shape
    limits: Limits
    paused: bool = False
    after_position: Count = 0
    """Where the event stream stood. Runs that had ended by then make up a new shape's opening balance."""


class Override(Data, frozen=True, kw_only=True):
    value: Name
    limit_nano_usd: Limit | None = None


class Change(Envelope, frozen=True, kw_only=True):
    """Its `subject` is the budget's name."""

    revision: Count
    """Its place in the one log of all budgets, from 1."""
    by: Name


class BudgetSet(Change, frozen=True, kw_only=True, tag="spendbus.budget.set.v1"):
    data: Definition


class BudgetOverridden(Change, frozen=True, kw_only=True, tag="spendbus.budget.overridden.v1"):
    data: Override


class BudgetRemoved(Change, frozen=True, kw_only=True, tag="spendbus.budget.removed.v1"):
    pass


class Opening(Data, frozen=True):
    generation: Count


class BudgetOpened(Change, frozen=True, kw_only=True, tag="spendbus.budget.opened.v1"):
    """The spend from before the budget was made has been counted."""

    data: Opening


class Lease(Struct, omit_defaults=True, gc=False):
    ceiling_nano_usd: int
    expires_at_s: float
    roomy: bool = False
    """It covers more than the calls that the run has in flight."""


class Wait(Struct, gc=False):
    since_s: float
    until_s: float
    hold_nano_usd: int
    root: bool


class Share(Struct, omit_defaults=True, gc=False):
    """One run's part in a pool."""

    spent_nano_usd: int = 0
    seq: int = 0
    position: int = 0
    done: bool = False
    request: int = 0
    lease: Lease | None = None
    wait: Wait | None = None


class Pool(Struct, omit_defaults=True):
    """One copy of a budget in one window."""

    scope: Scope
    spent_nano_usd: int
    limits: Limits | None = None
    revision: int = 0
    """Of the change that `limits` come from. For a thread, the start of that run in microseconds."""
    opening_nano_usd: int = 0
    shares: dict[str, Share] = {}
    """Of recent runs. The others' are kept apart as receipts, so that a pool stays small."""
    unpriced_model: str | None = None
    steps_reached: int = 0
    levels: list[Level] = []
    decided: int = 0
    for_agents: list[NoticeIssued] = []
    unsent: list[Decision] = []


class PoolTaken(Versioned, frozen=True, kw_only=True, tag="spendbus.budget.snapshot.v1"):
    data: Pool
