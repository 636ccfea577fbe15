"""What the policy decides: notices and aborts."""

from typing import Literal

from msgspec import field

from spendbus_events.envelope import Data, Envelope

Level = Literal["info", "warning", "critical", "exhausted", "inactive"]
AbortReason = Literal["budget_exceeded", "unpriced_model", "operator"]


class Scope(Data, frozen=True, kw_only=True):
    """One copy of a shared budget in one window."""

    name: str
    generation: int
    """The revision at which the budget took its shape; 0 for a thread."""
    value: str | None = None
    """Of the label that the budget has a copy for."""
    start_s: int = 0
    end_s: int | None = None


class Basis(Data, frozen=True, kw_only=True):
    """What a shared budget's total was made of."""

    scope: Scope
    revision: int
    """Of the change that set the limit."""
    runs: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each recent run, its last event counted and its spend."""
    earlier_nano_usd: int = 0


class Grounds(Data, frozen=True, kw_only=True):
    """What a decision was made from, so that replay can check it."""

    total_nano_usd: int
    limit_nano_usd: int
    seq: int
    """The run's event that called for it. For a shared budget, its number among that scope's decisions."""
    budget: Basis | None = None
    observe: bool = False
    """Recorded only: the agent is not told or stopped."""


class Notice(Grounds, frozen=True, kw_only=True):
    level: Level
    text: str
    """Holds no amount, since an agent may repeat it in public."""
    percent: int | None = None
    model: str | None = None


class Abort(Grounds, frozen=True, kw_only=True):
    reason: AbortReason
    model: str | None = None
    by: str | None = None


class NoticeIssued(Envelope, frozen=True, kw_only=True, tag="spendbus.notice.v1"):
    data: Notice


class AbortIssued(Envelope, frozen=True, kw_only=True, tag="spendbus.abort.v1"):
    data: Abort


Decision = NoticeIssued | AbortIssued
