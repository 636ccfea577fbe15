"""Events to JSON and back."""

from typing import Any, get_args

import msgspec

from spendbus_events import budgets, runs
from spendbus_events.decisions import Decision
from spendbus_events.envelope import Envelope, Seq, Time
from spendbus_events.snapshots import SnapshotTaken

Known = (
    runs.RunStarted
    | runs.SessionOpened
    | runs.UsageReported
    | runs.NoticeDelivered
    | runs.StateSaved
    | runs.RunEnded
    | runs.Control
    | runs.StateText
    | Decision
    | SnapshotTaken
    | budgets.BudgetSet
    | budgets.BudgetOverridden
    | budgets.BudgetRemoved
    | budgets.BudgetOpened
    | budgets.PoolTaken
)
_KNOWN_TYPES = {kind.__struct_config__.tag for kind in get_args(Known)}


class Undecodable(ValueError):
    """Not an event. The message names the cause."""


class _Foreign(msgspec.Struct):
    type: str
    id: str
    source: str
    subject: str
    time: Time
    seq: Seq | None = None


encode = msgspec.json.Encoder().encode
_decode_known = msgspec.json.Decoder(Known).decode
_decode_foreign = msgspec.json.Decoder(_Foreign).decode


def decode(data: bytes) -> Envelope:
    """An event of an unknown type comes back bare, so that it keeps its place in a run's sequence."""
    try:
        event: Envelope = _decode_known(data)
    except (ValueError, RecursionError) as error:
        return _bare(data, error)
    return event


def readable(data: bytes) -> Envelope | None:
    try:
        return decode(data)
    except Undecodable:
        return None


def decision_in(data: bytes) -> Decision | None:
    """None for a kind that only a newer release knows."""
    return event if isinstance(event := readable(data), Decision) else None


def _bare(data: bytes, cause: Exception) -> Envelope:
    try:
        foreign = _decode_foreign(data)
    except (ValueError, RecursionError):
        raise Undecodable(str(cause)) from cause
    if foreign.type in _KNOWN_TYPES:
        raise Undecodable(str(cause)) from cause
    fields: dict[str, Any] = {name: getattr(foreign, name) for name in ("id", "source", "subject", "time")}
    return Envelope(**fields) if foreign.seq is None else runs.Numbered(**fields, seq=foreign.seq)
