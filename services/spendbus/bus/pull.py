"""Reading streams through pull consumers.

nats-py's fetch() waits to fill its batch and can stall, so the pull requests are made here.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from spendbus.bus.connection import NO_MESSAGE, TIMEOUT_S, Bus, Refused, Unanswered
from spendbus.errors import BusError

BATCH = 1000
_POLL_S = 2
_PLACEMENT_WAITS_S = (0.5, 1.0, 2.0)


class Delivery(NamedTuple):
    subject: str
    data: bytes
    position: int
    stored_at_s: float
    reply: str

    @property
    def attempt(self) -> int:
        return int(_receipt(self.reply)[0])


def _receipt(reply: str) -> list[str]:
    """The attempt, the position, the consumer's own count and the time."""
    tokens = reply.split(".")
    return tokens[4:8] if len(tokens) == 9 else tokens[6:10]  # Newer servers put a domain and an account first.


def _delivery(message: Msg) -> Delivery:
    _, position, _, stored_at_ns = _receipt(message.reply)
    return Delivery(message.subject, message.data, int(position), int(stored_at_ns) / 1e9, message.reply)


class _Puller:
    def __init__(self, bus: Bus, stream: str, consumer: str) -> None:
        self.bus = bus
        self.next_subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self.inbox = bus.client.new_inbox()
        self.deliveries: list[Delivery] = []
        self.owed = 0
        """What the open pull request may still bring."""
        self.status = ""
        self.changed = asyncio.Event()

    async def hear(self, message: Msg) -> None:
        if message.reply:
            self.deliveries.append(_delivery(message))
            self.owed -= 1
        else:
            self.status = (message.headers or {}).get("Status", "")
            self.owed = 0
        self.changed.set()

    async def request(self, **how: object) -> None:
        self.owed, self.status = BATCH, ""
        await self.bus.send(self.next_subject, msgspec.json.encode({"batch": BATCH, **how}), self.inbox)

    async def wait(self, timeout_s: float) -> bool:
        self.changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                return await self.changed.wait()
        return False

    def take(self) -> list[Delivery]:
        taken, self.deliveries = self.deliveries, []
        return taken


async def consume(bus: Bus, stream: str, consumer: str, *, lasting: bool = True) -> AsyncGenerator[list[Delivery]]:
    """A consumer's messages, for ever. A batch is whatever has arrived, so none waits for another."""
    puller = _Puller(bus, stream, consumer)
    bus.intakes.append(await bus.subscribe(puller.inbox, puller.hear))
    expires_at_s, known_by_s = 0.0, time.monotonic() + (_POLL_S if bus.clustered else 0)
    while True:
        if puller.deliveries:
            bus.unfinished.add(puller)
            yield puller.take()
            if not puller.deliveries:
                bus.unfinished.discard(puller)
        elif bus.draining:
            await puller.wait(_POLL_S)
        elif puller.owed <= 0 or time.monotonic() >= expires_at_s:
            too_new = puller.status == "503" and time.monotonic() < known_by_s
            if not lasting and not too_new and (puller.owed > 0 or puller.status not in ("", "408")):
                raise BusError(f"NATS at {bus.address} broke off sending {stream}")  # The consumer may be gone.
            if puller.status not in ("", "408"):  # A leader change or a missing consumer: do not spin.
                await asyncio.sleep(0.2)
            expires_at_s = time.monotonic() + _POLL_S + 0.5
            await puller.request(expires=_POLL_S * 10**9)
        else:
            await puller.wait(expires_at_s - time.monotonic())


async def acknowledge(bus: Bus, deliveries: Iterable[Delivery]) -> None:
    for delivery in deliveries:
        await bus.send(delivery.reply)


async def put_off(bus: Bus, delivery: Delivery, delay_s: float) -> None:
    await bus.send(delivery.reply, b'-NAK {"delay": %d}' % (delay_s * 1e9))


async def read(
    bus: Bus, stream: str, subject: str, *, from_position: int = 1, since: datetime | None = None
) -> AsyncGenerator[list[Delivery]]:
    """What a stream holds on a subject, in order, until the reader has caught up."""
    name = await _reader(bus, stream, subject, from_position, since, idle_s=300)
    reached, count, moved_at_s, due = max(0, from_position - 1), 0, time.monotonic(), math.inf
    puller = _Puller(bus, stream, name)
    subscription = await bus.subscribe(puller.inbox, puller.hear)
    try:
        await puller.request(no_wait=True)
        while True:
            while puller.owed > 0:
                if not await puller.wait(TIMEOUT_S):
                    raise BusError(f"NATS at {bus.address} stopped sending {stream}; try again")
            batch, status = puller.take(), puller.status
            if status == "503" and bus.clustered and not count and time.monotonic() - moved_at_s < TIMEOUT_S:
                await asyncio.sleep(0.002)  # Word of the new consumer has yet to reach this server.
                await puller.request(no_wait=True)
                continue
            if status not in ("", "404", "408"):
                raise BusError(f"NATS at {bus.address} broke off reading {stream} (status {status}); try again")
            if batch:  # The server fills the next batch while the caller works on this one.
                reached, count = batch[-1].position, count + len(batch)
                _check_count(bus, stream, batch[-1], count)
                await puller.request(no_wait=True)
                yield batch
                moved_at_s = time.monotonic()
                continue
            # A replica may lag, or a message be replaced just now, so the leader says how far the reader must get.
            due = min(due, await _last_position(bus, stream, subject, since))
            if reached >= due:
                return
            if time.monotonic() - moved_at_s > TIMEOUT_S:
                raise BusError(f"a replica of {stream} at {bus.address} is behind its leader; try again")
            await asyncio.sleep(0.002)
            await puller.request(no_wait=True)
    finally:
        if not bus.closed.is_set():
            await subscription.unsubscribe()
            await bus.send(f"$JS.API.CONSUMER.DELETE.{stream}.{name}", reply=puller.inbox)


async def follow(bus: Bus, stream: str, subject: str, *, from_position: int) -> AsyncGenerator[list[Delivery]]:
    """What a stream holds on a subject from a position on, in order and for ever. If a message is missed, it raises."""
    name = await _reader(bus, stream, subject, from_position, None, idle_s=30)
    count = 0
    async for batch in consume(bus, stream, name, lasting=False):
        count += len(batch)
        _check_count(bus, stream, batch[-1], count)
        yield batch


def _check_count(bus: Bus, stream: str, last: Delivery, count: int) -> None:
    if int(_receipt(last.reply)[2]) != count:
        raise BusError(f"NATS at {bus.address} dropped messages of {stream}")


async def _last_position(bus: Bus, stream: str, subject: str, since: datetime | None) -> int:
    try:
        message = (await bus.api(f"STREAM.MSG.GET.{stream}", {"last_by_subj": subject or ">"}))["message"]
    except Refused as refusal:
        if refusal.code != NO_MESSAGE:
            raise
        return 0
    return 0 if since and datetime.fromisoformat(message["time"]) < since else int(message["seq"])


async def _reader(bus: Bus, stream: str, subject: str, from_position: int, since: datetime | None, idle_s: int) -> str:
    config: dict[str, Any] = {
        "filter_subject": subject,
        "deliver_policy": "by_start_time" if since else "by_start_sequence",
        **({"opt_start_time": since} if since else {"opt_start_seq": max(1, from_position)}),
        "ack_policy": "none",
        "mem_storage": True,
        "num_replicas": 1,
        "inactive_threshold": idle_s * 10**9,
    }
    create = partial(bus.api, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
    # A cluster may place it on a server that has just died. Each try draws again, and a spare one expires.
    for wait_s in _PLACEMENT_WAITS_S if bus.clustered else ():
        with suppress(Unanswered):
            return str((await create(wait_s))["name"])
    return str((await create())["name"])
