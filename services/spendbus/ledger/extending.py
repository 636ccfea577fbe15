"""Extending a stored snapshot by events that follow it, which spares reading the run's history. Pure."""

from collections.abc import Mapping

from spendbus.ledger.fold import annotate, evolve
from spendbus_events.runs import Numbered, RunEvent
from spendbus_events.snapshots import Snapshot

News = list[tuple[int, RunEvent]]


def news_for(snapshot: Snapshot, by_position: Mapping[int, RunEvent]) -> News | None:
    """The events that it lacks, in order. None unless each is the run's next.

    Only the whole history tells a late event from a repeat or a conflict.
    """
    news = [
        (position, event)
        for position, event in sorted(by_position.items())
        # An event that overtook the one before it lies behind the snapshot's position, and is new all the same.
        if not isinstance(event, Numbered) or position > snapshot.position or event.seq > snapshot.last_seq
    ]
    numbers = (event.seq for _, event in news if isinstance(event, Numbered))
    return news if all(seq == due for due, seq in enumerate(numbers, snapshot.last_seq + 1)) else None


def extend(snapshot: Snapshot, news: News) -> Snapshot:
    """In place."""
    for position, event in news:
        if isinstance(event, Numbered):
            evolve(snapshot, event)
            snapshot.position = max(snapshot.position, position)
        else:
            annotate(snapshot, event)
    return snapshot
