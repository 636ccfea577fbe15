"""The answers to a runner's requests. A request names its run in the subject."""

from msgspec import Struct

from spendbus_events.decisions import Decision


class Pending(Struct, frozen=True):
    decisions: list[Decision]


class Resumable(Struct, frozen=True):
    known: bool
    state: str | None = None
    labels: dict[str, str] = {}
