"""What the policy decides: notices and aborts."""

from typing import Literal

from spendbus_events.envelope import Data, Envelope

Level = Literal["info", "warning", "critical", "exhausted", "inactive"]
AbortReason = Literal["budget_exceeded", "unpriced_model", "operator"]


class Grounds(Data, frozen=True, kw_only=True):
    """What a decision was made from, so that replay can check it."""

    total_nano_usd: int
    limit_nano_usd: int
    seq: int
    """The run's event that called for it."""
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
