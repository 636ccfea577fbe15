"""The events of a run: the numbered ones that its runner writes, and the two that others write about it."""

from typing import Annotated, Literal

from msgspec import Meta, field

from spendbus_events.decisions import Level
from spendbus_events.envelope import Count, Data, Envelope, Labels, Name, Seq
from spendbus_events.limits import Limit, Limits
from spendbus_events.money import NanoUsd
from spendbus_events.usage import Usage

MAX_ERROR_LENGTH = 1000
MAX_STATE_BYTES = 256 * 1024

EndState = Literal["completed", "failed", "cancelled", "timed_out", "interrupted"]
Origin = Literal["live", "imported", "demo"]
Billing = Literal["metered", "subscription"]


class Start(Data, frozen=True, kw_only=True):
    limits: Limits
    runtime: Name | None = None
    session_id: Name | None = None
    labels: Labels = field(default_factory=dict)
    origin: Origin = "live"
    resumes: Name | None = None
    provider: Name | None = None
    billing: Billing | None = None
    thread_cap_nano_usd: Limit | None = None
    timeout_ms: Count | None = None
    state_tool: Name = "task_update"


class Session(Data, frozen=True):
    session_id: Name


class Delivery(Data, frozen=True, kw_only=True):
    level: Level
    agent: Name
    budget: Name | None = None


class Saved(Data, frozen=True):
    sha256: Name


class End(Data, frozen=True, kw_only=True):
    state: EndState
    reason: Name | None = None
    error: Annotated[str, Meta(max_length=MAX_ERROR_LENGTH)] | None = None
    cost_nano_usd: NanoUsd | None = None
    """The runner's own total, which replay holds against the fold."""
    incomplete: bool = False


class Numbered(Envelope, frozen=True, kw_only=True):
    seq: Seq


class RunStarted(Numbered, frozen=True, kw_only=True, tag="spendbus.run.started.v1"):
    data: Start


class SessionOpened(Numbered, frozen=True, kw_only=True, tag="spendbus.run.session.v1"):
    """The runtime moved to a session that the start did not name."""

    data: Session


class UsageReported(Numbered, frozen=True, kw_only=True, tag="spendbus.run.usage.v1"):
    data: Usage


class NoticeDelivered(Numbered, frozen=True, kw_only=True, tag="spendbus.run.notice_delivered.v1"):
    data: Delivery


class StateSaved(Numbered, frozen=True, kw_only=True, tag="spendbus.run.state_saved.v1"):
    data: Saved


class RunEnded(Numbered, frozen=True, kw_only=True, tag="spendbus.run.ended.v1"):
    data: End


class Request(Data, frozen=True):
    by: Name


class Silence(Data, frozen=True):
    after_seq: Count


class AbortRequested(Envelope, frozen=True, kw_only=True, tag="spendbus.run.abort_requested.v1"):
    data: Request


class RunLost(Envelope, frozen=True, kw_only=True, tag="spendbus.run.lost.v1"):
    data: Silence


class State(Data, frozen=True):
    text: str


class StateText(Envelope, frozen=True, kw_only=True, tag="spendbus.run.state.v1"):
    """What the agent saved. It goes to the private stream alone."""

    data: State


Control = AbortRequested | RunLost
RunEvent = Numbered | Control
