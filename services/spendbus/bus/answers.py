"""Answering runners' requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats.aio.msg import Msg

from spendbus.bus.connection import Bus
from spendbus.errors import BusError
from spendbus_events import subjects

_AT_ONCE = 2000


async def answer(bus: Bus, question: str, reply: Callable[[str, bytes], Awaitable[bytes]]) -> None:
    """One replica answers each request, with `reply(run_id, body)`. A runner that hears nothing asks again."""
    room = asyncio.Semaphore(_AT_ONCE)

    async def one(request: Msg, run_id: str) -> None:
        try:
            with suppress(BusError, ValueError):
                await bus.send(request.reply, await reply(run_id, request.data))
        finally:
            room.release()

    async def hear(request: Msg) -> None:
        if request.reply and subjects.is_run_id(run_id := request.subject.rpartition(".")[2]):
            await room.acquire()
            bus.unfinished.add(task := asyncio.create_task(one(request, run_id)))
            task.add_done_callback(bus.unfinished.discard)

    bus.intakes.append(await bus.subscribe(f"{subjects.ASK}.{question}.*", hear, queue="policy"))
