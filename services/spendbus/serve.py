"""Running the services. They keep no state, so on any trouble with the bus they start over on a new connection."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from spendbus.bus import streams
from spendbus.bus.connection import Bus, ClusterDown
from spendbus.errors import BusError
from spendbus.ledger import projector
from spendbus.log import logger
from spendbus.policy import service as policy
from spendbus.tasks import Loop, until_first_ends
from spendbus_events import subjects


class Service(NamedTuple):
    name: str
    start: Callable[[Bus], Awaitable[list[Loop]]]
    """It subscribes to what the service answers, and gives back its endless loops."""
    url: str = ""


CORE = (Service("ledger", projector.start), Service("policy", policy.start))
_DRAIN_S = 5.0
_RETRY_S = 0.25


def on_termination() -> asyncio.Event:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    return stopping


async def serve(
    services: Sequence[Service], connect: Callable[[], Awaitable[Bus]], stopping: asyncio.Event, ready: asyncio.Event
) -> None:
    """Until `stopping` is set. A bus that fails before the services first ran is an error, unless it is a cluster
    that is down or between leaders; later it is waited for.

    `ready` is set for as long as they are at work.
    """
    last_trouble, served = "", False
    while not stopping.is_set():
        bus = None
        try:
            async with (bus := await connect()):
                loops = await _start(services, bus)
                logger().info("serving", services=[each.name for each in services], nats_url=str(bus.address))
                ready.set()
                served = True
                last_trouble = ""
                try:
                    await until_first_ends(*loops, _drain(bus, stopping), bus.closed.wait())
                finally:
                    ready.clear()
        except BusError as error:
            if not (served or isinstance(error, ClusterDown) or (bus and bus.may_pass(error))):
                raise
            if str(error) != last_trouble:
                logger().warning("bus_unavailable", error=(last_trouble := str(error)))
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _RETRY_S)


async def _drain(bus: Bus, stopping: asyncio.Event) -> None:
    """Take no more work, and finish what has been taken. The rest goes to other replicas with no wait for a timeout."""
    await stopping.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_S):
            await bus.drain()


async def _start(services: Sequence[Service], bus: Bus) -> list[Loop]:
    async def say_alive(url: str, ping: Any) -> None:
        await bus.send(ping.reply, url.encode() or b"ok")

    await streams.state(bus, streams.SNAPSHOTS)  # Fails unless the bus is provisioned.
    loops: list[Loop] = []
    for name, start, url in services:
        loops += await start(bus)
        await bus.subscribe(f"{subjects.HEALTH}.{name}", partial(say_alive, url), queue=name)
    return loops
