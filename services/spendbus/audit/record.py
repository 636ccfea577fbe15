"""The record, from the bus or from an export: every budget change, event and decision, and nothing private."""

import asyncio
import codecs
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import SettingsError
from spendbus.ledger.intake import MAX_AHEAD_S, MAX_EVENT_BYTES, take_in
from spendbus_events import codec, subjects
from spendbus_events.envelope import Envelope
from spendbus_events.runs import Numbered

_CATCH_UP_S = 5.0
_CHUNK_BYTES = 1 << 17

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
    return Cut(*[await end_of(bus, stream) for stream in (streams.DECISIONS, streams.BUDGETS, streams.EVENTS)])


async def end_of(bus: Bus, stream: str) -> int:
    return int((await streams.state(bus, stream))["last_seq"])


async def catch_up(bus: Bus, wait_s: float = _CATCH_UP_S) -> None:
    """Give the services a moment to finish what is on the bus, so that lag is not taken for a fault."""
    deadline_s = time.monotonic() + wait_s
    for service in streams.SERVICES:
        while await streams.lag(bus, service) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.02)
    while await _changes_lag(bus) and time.monotonic() < deadline_s:
        await asyncio.sleep(0.02)


async def _changes_lag(bus: Bus) -> int:
    info = await bus.api(f"CONSUMER.INFO.{streams.BUDGETS}.{streams.CHANGES}")
    return int(info["num_pending"] + info["num_ack_pending"])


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
            event = None
            with suppress(codec.Undecodable):
                event = codec.decode(delivery.data)
            yield event, delivery


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """An export that can be read more than once, also if it is a pipe."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb", buffering=_CHUNK_BYTES))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise SettingsError(f"the export cannot be read: {error}") from error
        yield file


def in_file(path: Path) -> Callable[[], AsyncIterator[Batch]]:
    """Each call reads the export from its start."""

    async def read() -> AsyncIterator[Batch]:
        with opened(path) as file:
            for batch in batches_in(file):
                yield batch

    return read


def batches_in(file: IO[bytes], progress: Progress = silently) -> Iterator[Batch]:
    size, number = file.seek(0, 2), 0
    file.seek(0)
    while lines := file.readlines(_CHUNK_BYTES):
        try:
            batch = Batch(list(map(codec.decode, lines)), [])
        except codec.Undecodable:
            batch = _line_by_line(lines, number + 1)
        number += len(lines)
        progress(file.tell(), size)
        yield batch


def closing_decisions(file: IO[bytes]) -> Iterator[Envelope]:
    """The decisions at an export's end, found without reading its events."""
    end = file.seek(0, 2)
    span = _CHUNK_BYTES
    while span < end:
        file.seek(end - span)
        file.readline()
        if any(isinstance(event, Numbered) for event in _line_by_line(file.readlines(4096), 1).events):
            break
        span *= 2
    file.seek(max(0, end - span))
    while lines := file.readlines(_CHUNK_BYTES):
        yield from _line_by_line([line for line in lines if b'"scope"' in line], 1).events


def _line_by_line(lines: list[bytes], first: int) -> Batch:
    batch = Batch([], [])
    for number, line in enumerate(lines, first):
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                batch.events.append(codec.decode(text))
            except codec.Undecodable as error:
                batch.unreadable.append(f"line {number}: {error}")
    return batch
