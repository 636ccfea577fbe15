"""The record on the bus: every budget change, event and decision, and nothing private."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import NamedTuple

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.ledger.intake import MAX_AHEAD_S, MAX_EVENT_BYTES, take_in
from spendbus_events import codec, subjects
from spendbus_events.envelope import Envelope
from spendbus_events.runs import Numbered

Progress = Callable[[int, int], object]
"""Told how much is done, and of how much."""


def silently(done: int, total: int) -> None:
    pass


class Batch(NamedTuple):
    events: list[Envelope]
    unreadable: list[str]
    """Where each unreadable message or line is, and what is wrong with it."""


class Cut(NamedTuple):
    """A position in each stream, taken in this order: the decisions rest on nothing beyond the other two."""

    decisions: int
    changes: int
    events: int


async def cut(bus: Bus) -> Cut:
    return Cut(*[await streams.end_of(bus, stream) for stream in (streams.DECISIONS, streams.BUDGETS, streams.EVENTS)])


async def stored_events(
    bus: Bus, end: int, *, after: int = 0, positions: dict[str, int] | None = None
) -> AsyncIterator[tuple[Batch, list[pull.Delivery]]]:
    """The events up to a position, and beside them their messages. `positions` gets each run's last numbered one."""
    if end <= after:
        return
    positions = {} if positions is None else positions
    run_on: dict[str, str] = {}
    decode = codec.decode
    async with aclosing(pull.read(bus, streams.EVENTS, f"{subjects.EVENTS}.>", from_position=after + 1)) as batches:
        async for deliveries in batches:
            events: list[Envelope] = []
            kept, unreadable = [], []
            for delivery in deliveries:
                subject, data, position, stored_at_s, _ = delivery
                if position > end:
                    break
                try:
                    event = decode(data)
                    # The intake's dear part is the subject, and its verdict holds for all of a run's numbered events.
                    if (
                        run_on.get(subject) == event.subject
                        and isinstance(event, Numbered)
                        and len(data) <= MAX_EVENT_BYTES
                        and 0 <= event.time.timestamp() <= stored_at_s + MAX_AHEAD_S
                    ):
                        positions[event.subject] = position
                    elif isinstance(take_in(subject, data, stored_at_s), Numbered):
                        run_on[subject], positions[event.subject] = event.subject, position
                except codec.Undecodable as error:
                    unreadable.append(f"message {position}: {error}")
                else:
                    events.append(event)
                    kept.append(delivery)
            yield Batch(events, unreadable), kept
            if deliveries[-1].position >= end:
                return


def stored_decisions(bus: Bus, after: int = 0) -> AsyncIterator[tuple[Envelope | None, pull.Delivery]]:
    return _stored(bus, streams.DECISIONS, f"{subjects.DECISIONS}.>", after)


def stored_changes(bus: Bus, after: int = 0) -> AsyncIterator[tuple[Envelope | None, pull.Delivery]]:
    return _stored(bus, streams.BUDGETS, subjects.BUDGETS, after)


async def _stored(
    bus: Bus, stream: str, subject: str, after: int
) -> AsyncIterator[tuple[Envelope | None, pull.Delivery]]:
    async for deliveries in pull.read(bus, stream, subject, from_position=after + 1):
        for delivery in deliveries:
            yield codec.readable(delivery.data), delivery
