"""A command's connection to the bus."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from spendbus.bus import locate
from spendbus.bus.connection import Bus
from spendbus.runner.outbox import deliver_left_behind
from spendbus.settings import Site


@asynccontextmanager
async def operator_bus() -> AsyncIterator[Bus]:
    """It first delivers what dead runners on this host left behind."""
    site = Site.from_environment()
    async with await locate.connect(site, "operator") as bus:
        await deliver_left_behind(site, bus)
        yield bus
