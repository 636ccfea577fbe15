"""Running the services. They keep no state, so on any trouble with the bus they start over on a new connection."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from spendbus.bus import streams
from spendbus.bus.connection import Bus
from spendbus.errors import BusError
from spendbus.ledger import projector
from spendbus.log import logger
from spendbus.policy import service as policy
from spendbus.tasks import Loop, until_first_ends
from spendbus_events import subjects

# Each subscribes to what it answers, and gives back its endless loops.
_STARTS: dict[str, Callable[[Bus], Awaitable[list[Loop]]]] = {"ledger": projector.start, "policy": policy.start}
_RETRY_S = 0.25


def on_termination() -> asyncio.Event:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    return stopping


async def serve(
    names: Sequence[str], connect: Callable[[], Awaitable[Bus]], stopping: asyncio.Event, ready: asyncio.Event
) -> None:
    """Until `stopping` is set. A bus that fails before the services first ran is an error; later it is waited for."""
    last_trouble = ""
    while not stopping.is_set():
        try:
            async with await connect() as bus:
                loops = await _start(names, bus)
                logger().info("serving", services=list(names), nats_url=str(bus.address))
                ready.set()
                last_trouble = ""
                await until_first_ends(*loops, stopping.wait(), bus.closed.wait())
        except BusError as error:
            if not ready.is_set():
                raise
            if str(error) != last_trouble:
                logger().warning("bus_unavailable", error=(last_trouble := str(error)))
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _RETRY_S)


async def _start(names: Sequence[str], bus: Bus) -> list[Loop]:
    async def say_alive(ping: Any) -> None:
        await bus.send(ping.reply, b"ok")

    for name in names:
        await streams.lag(bus, name)  # Fails unless the bus is provisioned.
    loops: list[Loop] = []
    for name in names:
        await bus.subscribe(f"{subjects.HEALTH}.{name}", say_alive, queue=name)
        loops += await _STARTS[name](bus)
    return loops
