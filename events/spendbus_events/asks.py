"""A runner's requests and their answers. A request names its run in the subject."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from spendbus_events.decisions import Decision, NoticeIssued
from spendbus_events.envelope import Count, Labels
from spendbus_events.limits import Limit
from spendbus_events.money import NanoUsd

Verdict = Literal["go", "wait", "refuse"]


class Pending(Struct, frozen=True):
    decisions: list[Decision]
    budgets_revision: int = 0


class Resumable(Struct, frozen=True):
    known: bool
    state: str | None = None
    labels: dict[str, str] = {}
    thread_cap_nano_usd: Limit | None = None


class Admission(Struct, frozen=True, tag="admission"):
    """May a run with these labels start?"""

    labels: Labels
    thread_cap_nano_usd: Limit | None = None
    asked_at_s: float | None = None
    """By the runner's clock, which decides the window that its spend belongs to."""


class Claim(Struct, frozen=True, tag="claim"):
    """It gives back the run's lease, but for its calls in flight, and may ask for one call more."""

    number: Count
    seq: Count
    """The run's last event, which the bus has acknowledged."""
    held_nano_usd: NanoUsd = 0
    in_flight: bool = False
    want_nano_usd: NanoUsd | None = None
    root: bool = True
    waiting_since_s: Annotated[float, Meta(ge=0)] = 0


class Grant(Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    budgets_revision: int = 0
    shared: bool = True
    """Whether any budget holds this run back."""
    room_nano_usd: int = 0
    """What the run may have spent and in flight, beyond its total at the claim's `seq`."""
    roomy: bool = False
    """If not, it is good for the one call, and the run claims again as each call ends."""
    valid_s: float = 0
    notices: list[NoticeIssued] = []
    reason: str | None = None
    error: str | None = None
