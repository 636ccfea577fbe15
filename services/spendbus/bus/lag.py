"""How far behind a service is."""

import asyncio
import time
from datetime import datetime
from typing import Any

from spendbus.bus import streams
from spendbus.bus.connection import Bus

_CHANGES = [(streams.BUDGETS, streams.CHANGES, "")]


async def of(bus: Bus, service: str) -> int:
    """The messages that it has yet to finish."""
    changes = _CHANGES if service == "policy" else []
    return sum(map(_unfinished, await _infos(bus, streams.consumers(service) + changes)))


async def is_past(bus: Bus, service: str, position: int) -> bool:
    """Whether it has finished with its stream up to this position."""
    return await _are_past(bus, streams.consumers(service), position)


async def catch_up(bus: Bus, wait_s: float = 5) -> None:
    """Give the services a moment to finish what is on the bus now, so that lag is not taken for a fault."""
    deadline_s = time.monotonic() + wait_s
    for consumers in (*map(streams.consumers, streams.SERVICES), _CHANGES):
        await reaches_end(bus, consumers, deadline_s - time.monotonic())


async def reaches_end(bus: Bus, consumers: list[tuple[str, str, str]], wait_s: float) -> bool:
    """Whether these consumers of one stream finish what it holds now, within this time."""
    deadline_s, position = time.monotonic() + wait_s, await streams.end_of(bus, consumers[0][0])
    while not await _are_past(bus, consumers, position):
        if time.monotonic() > deadline_s:
            return False
        await asyncio.sleep(0.02)
    return True


async def _are_past(bus: Bus, consumers: list[tuple[str, str, str]], position: int) -> bool:
    infos = await _infos(bus, consumers)
    return all(info["ack_floor"]["stream_seq"] >= position or not _unfinished(info) for info in infos)


async def _infos(bus: Bus, consumers: list[tuple[str, str, str]]) -> list[dict[str, Any]]:
    return [await bus.api(f"CONSUMER.INFO.{stream}.{name}") for stream, name, _ in consumers]


def _unfinished(info: dict[str, Any]) -> int:
    """After a crash, nats-server 2.10 can count a replaced snapshot as unacknowledged for ever.

    A real one would have been delivered again by now, since a service is waiting for messages.
    """
    now = datetime.fromisoformat(info["ts"])
    delivered = datetime.fromisoformat(info["delivered"].get("last_active") or info["ts"])
    phantom = info["num_waiting"] and (now - delivered).total_seconds() > 3 * streams.ACK_WAIT_S
    return int(info["num_pending"] + (0 if phantom else info["num_ack_pending"]))
