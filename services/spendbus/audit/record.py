"""The record, from the bus or from an export: every event and decision, and nothing private."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import SettingsError
from spendbus.ledger.intake import take_in
from spendbus_events import codec, subjects
from spendbus_events.envelope import Envelope

_CATCH_UP_S = 5.0
_CHUNK_BYTES = 1 << 20


class Batch(NamedTuple):
    events: list[Envelope]
    unreadable: list[str]
    """Where each unreadable message or line is, and what is wrong with it."""


Record = Callable[[], AsyncIterator[Batch]]
"""It can be read more than once."""


async def catch_up(bus: Bus, wait_s: float = _CATCH_UP_S) -> None:
    """Give the services a moment to finish what is on the bus, so that lag is not taken for a fault."""
    deadline_s = time.monotonic() + wait_s
    for service in streams.SERVICES:
        while await streams.lag(bus, service) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.02)


async def stored_events(bus: Bus, end: int) -> AsyncIterator[tuple[Batch, list[bytes]]]:
    """The events up to a position, and beside them their bytes."""
    async for deliveries in pull.read(bus, streams.EVENTS, f"{subjects.EVENTS}.>"):
        batch, stored = Batch([], []), []
        for subject, data, position, stored_at_s, _ in deliveries:
            if position > end:
                break
            try:
                batch.events.append(take_in(subject, data, stored_at_s))
                stored.append(data)
            except codec.Undecodable as error:
                batch.unreadable.append(f"message {position}: {error}")
        yield batch, stored
        if deliveries[-1].position >= end:
            return


async def stored_decisions(bus: Bus) -> AsyncIterator[tuple[Envelope, bytes]]:
    async for deliveries in pull.read(bus, streams.DECISIONS, f"{subjects.DECISIONS}.>"):
        for delivery in deliveries:
            yield codec.decode(delivery.data), delivery.data


def in_file(path: Path) -> Record:
    async def read() -> AsyncIterator[Batch]:
        try:
            file = path.open("rb")
        except OSError as error:
            raise SettingsError(f"the export cannot be read: {error}") from error
        with file:
            number = 0
            while lines := file.readlines(_CHUNK_BYTES):
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
                batch = Batch([], [])
                for at, line in enumerate(lines, number + 1):
                    try:
                        batch.events.append(codec.decode(line))
                    except codec.Undecodable as error:
                        if line.strip():
                            batch.unreadable.append(f"line {at}: {error}")
                number += len(lines)
                yield batch

    return read
