"""The fold: a run's events to its snapshot. Pure, and shared by the projector, the runner and replay."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec.structs import astuple

from spendbus_events import codec
from spendbus_events.envelope import Envelope
from spendbus_events.limits import Limits
from spendbus_events.runs import (
    AbortRequested,
    Control,
    NoticeDelivered,
    Numbered,
    RunEnded,
    RunEvent,
    RunStarted,
    SessionOpened,
    Start,
    StateSaved,
    UsageReported,
)
from spendbus_events.snapshots import BUCKET_S, Bucket, Conflict, Entry, Moment, Snapshot

# These keep a snapshot within one NATS message, whatever a runner sends.
MAX_KEYS = 1000
MAX_LISTED = 100
MAX_BUCKETS = 20_000


def blank(first: RunEvent) -> Snapshot:
    return Snapshot(first.subject, first.time, first.time, total_nano_usd=0, last_seq=0)


def fold(events: Iterable[RunEvent]) -> Snapshot:
    """One run's events, at least one, in any order and with any duplicates."""
    events = list(events)
    snapshot = blank(min(events, key=lambda event: event.time))
    for standing, has_rival in in_sequence(events):
        if has_rival:
            _conflict(snapshot, standing.seq, "two different events have this number")
        evolve(snapshot, standing)
    for event in events:
        if not isinstance(event, Numbered):
            annotate(snapshot, event)
    return snapshot


def in_sequence(events: Iterable[RunEvent]) -> Iterator[tuple[Numbered, bool]]:
    """One event for each number, and whether it has a rival. The dearest stands, so that a conflict lifts no limit."""
    numbered = sorted((event for event in events if isinstance(event, Numbered)), key=lambda event: event.seq)
    for _, copies in groupby(numbered, key=lambda event: event.seq):
        first, *others = copies
        has_rival = any(other != first for other in others)
        yield max(first, *others, key=_dearest) if has_rival else first, has_rival


def last_news(stored: Iterable[tuple[int, Envelope]]) -> int:
    """The position of the last numbered event that is no repeat. Shared budgets go by it, to count a run once."""
    first: dict[bytes, int] = {}
    for position, event in stored:
        if isinstance(event, Numbered):
            first.setdefault(codec.encode(event), position)
    return max(first.values(), default=0)


def evolve(snapshot: Snapshot, event: Numbered) -> None:
    """Take in an event numbered after all that the snapshot holds. In place, since replay does this a million times."""
    seq = event.seq
    if seq != snapshot.last_seq + 1 and len(snapshot.gaps) < MAX_LISTED:
        snapshot.gaps.append((snapshot.last_seq + 1, seq - 1))
    if snapshot.last_seq == 0:
        _begin(snapshot, event)
    snapshot.last_seq = seq
    snapshot.updated_at = event.time
    if type(event) is UsageReported:
        _count(snapshot, event)
    elif type(event) is RunEnded:
        if snapshot.end:
            _conflict(snapshot, seq, "a second ending")
        snapshot.end = snapshot.end or event.data
    elif type(event) is StateSaved:
        snapshot.state_sha256 = event.data.sha256
    elif type(event) is SessionOpened and len(snapshot.sessions) < MAX_KEYS:
        snapshot.sessions.append(event.data.session_id)
    elif type(event) is NoticeDelivered and event.data.budget and event.data.agent == "root":
        if len(snapshot.shared_notices) < MAX_LISTED:
            snapshot.shared_notices.append(Moment(seq, event.time, snapshot.total_nano_usd, event.data.level))
    elif type(event) is RunStarted and seq != 1:
        _conflict(snapshot, seq, "a start that is not the first event")


def annotate(snapshot: Snapshot, event: Control) -> None:
    """Take in an event from outside the sequence. Order and repeats make no difference."""
    if isinstance(event, AbortRequested):
        earlier = snapshot.abort_request
        if earlier is None or (event.time, event.data.by) < (earlier.time, earlier.name or ""):
            snapshot.abort_request = Moment(0, event.time, 0, event.data.by)
    else:
        snapshot.lost_after_seq = max(event.data.after_seq, snapshot.lost_after_seq or 0)


def is_pressing(snapshot: Snapshot | None, event: RunEvent) -> bool:
    """Whether the event ends the run or seems to call for a decision. It only sets which run is folded first."""
    if type(event) is not UsageReported:
        return type(event) in (AbortRequested, RunEnded)
    if snapshot is None or (step_nano_usd := snapshot.next_step_nano_usd) is None:
        return snapshot is None
    entry = snapshot.entries.get(event.data.key)
    rise_nano_usd = (event.data.cost_nano_usd or 0) - (entry.usage.cost_nano_usd or 0 if entry else 0)
    return snapshot.total_nano_usd + rise_nano_usd >= step_nano_usd


def _begin(snapshot: Snapshot, event: Numbered) -> None:
    snapshot.started_at = event.time
    if event.seq == 1:  # Otherwise the limits are in the gap, and no guess may stop the run.
        snapshot.start = event.data if isinstance(event, RunStarted) else Start(limits=Limits())
        snapshot.next_step_nano_usd = snapshot.start.limits.steps_nano_usd[0]


def _count(snapshot: Snapshot, event: UsageReported) -> None:
    usage = event.data
    # Usage's `key` and `known_cost_nano_usd` are spelled out: calling them takes a tenth of a replay.
    key = usage.model_key or usage.key
    bucket_start_s = int(event.time.timestamp()) // BUCKET_S * BUCKET_S
    entry = snapshot.entries.get(key)
    unpriced = usage.cost_source == "unknown"
    if unpriced and snapshot.unpriced is None:
        snapshot.unpriced = Moment(event.seq, event.time, snapshot.total_nano_usd, usage.model)
    if entry is None:
        if len(snapshot.entries) >= MAX_KEYS:
            return _conflict(snapshot, event.seq, f"not counted: a run has at most {MAX_KEYS} usage keys")
        snapshot.entries[key] = Entry(usage, bucket_start_s)
    elif usage.model_key or usage.final or not entry.usage.final:
        before_nano_usd = 0 if entry.usage.cost_source == "unknown" else entry.usage.cost_nano_usd or 0
        snapshot.total_nano_usd -= before_nano_usd
        if bucket_start_s != entry.bucket_start_s and _bucket_count(snapshot) < MAX_BUCKETS:
            entry.earlier.append(Bucket(entry.bucket_start_s, before_nano_usd, astuple(entry.usage.tokens)))
        entry.usage, entry.bucket_start_s = usage, bucket_start_s
    else:
        return None
    snapshot.total_nano_usd += 0 if unpriced else usage.cost_nano_usd or 0
    if snapshot.next_step_nano_usd is not None and snapshot.total_nano_usd >= snapshot.next_step_nano_usd:
        _climb(snapshot, event)
    return None


def _bucket_count(snapshot: Snapshot) -> int:
    return sum(len(entry.earlier) for entry in snapshot.entries.values())


def _climb(snapshot: Snapshot, event: UsageReported) -> None:
    assert snapshot.start
    ahead = snapshot.start.limits.steps_nano_usd[len(snapshot.reached) :]
    while ahead and snapshot.total_nano_usd >= ahead[0]:
        snapshot.reached.append(Moment(event.seq, event.time, snapshot.total_nano_usd))
        del ahead[0]
    snapshot.next_step_nano_usd = ahead[0] if ahead else None


def _conflict(snapshot: Snapshot, seq: int, what: str) -> None:
    if len(snapshot.conflicts) < MAX_LISTED:
        snapshot.conflicts.append(Conflict(seq, what))


def _dearest(event: Numbered) -> tuple[int, bytes]:
    """The bytes break a tie the same way in any order."""
    cost_nano_usd = event.data.known_cost_nano_usd if isinstance(event, UsageReported) else None
    return cost_nano_usd or 0, codec.encode(event)
