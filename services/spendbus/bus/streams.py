"""The streams and durable consumers, and how they are made."""

import asyncio
import time
from typing import Any

from spendbus.bus.connection import Bus, NoResponders, Refused
from spendbus.errors import BusError
from spendbus_events import subjects
from spendbus_events.runs import MAX_STATE_BYTES

EVENTS = "SPENDBUS_EVENTS"
STATE = "SPENDBUS_STATE"
DECISIONS = "SPENDBUS_DECISIONS"
SNAPSHOTS = "SPENDBUS_SNAPSHOTS"
SET_ASIDE = "SPENDBUS_SET_ASIDE"
RUNNING = "SPENDBUS_RUNNING"
BUDGETS = "SPENDBUS_BUDGETS"
POOLS = "SPENDBUS_POOLS"
RECEIPTS = "SPENDBUS_RECEIPTS"

SERVICES = ("ledger", "policy")
WATCH = "watch"
CHANGES = "changes"
WEBHOOKS = "webhooks"
MAX_MESSAGE_BYTES = 1024 * 1024
ACK_WAIT_S = 2
_NAME_IN_USE = 10058
_ELECTION_S = 60

_RECORD = {"deny_delete": True, "deny_purge": True, "allow_rollup_hdrs": False, "discard": "new"}
_STREAMS: dict[str, dict[str, Any]] = {
    EVENTS: {"subjects": [f"{subjects.EVENTS}.>"], "max_msg_size": MAX_MESSAGE_BYTES, **_RECORD},
    # JSON spells a control character in six bytes.
    STATE: {"subjects": [f"{subjects.STATE}.*"], "max_msg_size": 7 * MAX_STATE_BYTES, **_RECORD},
    DECISIONS: {
        "subjects": [f"{subjects.DECISIONS}.>"],
        "republish": {"src": f"{subjects.DECISIONS}.>", "dest": f"{subjects.LIVE}.>"},
        **_RECORD,
    },
    SNAPSHOTS: {
        "subjects": [f"{subjects.SNAPSHOTS}.*.*"],
        "max_msgs_per_subject": 1,
        "republish": {"src": f"{subjects.SNAPSHOTS}.*.*", "dest": f"{subjects.LIVE}.snapshot.run.{{{{wildcard(2)}}}}"},
    },
    SET_ASIDE: {"subjects": [f"{subjects.SET_ASIDE}.*"], **_RECORD},
    BUDGETS: {
        "subjects": [subjects.BUDGETS],
        "republish": {"src": subjects.BUDGETS, "dest": f"{subjects.LIVE}.budgets"},
        **_RECORD,
    },
    POOLS: {
        "subjects": [f"{subjects.POOLS}.>"],
        "max_msgs_per_subject": 1,
        "republish": {"src": f"{subjects.POOLS}.>", "dest": f"{subjects.LIVE}.snapshot.budget.>"},
    },
    RECEIPTS: {"subjects": [f"{subjects.RECEIPTS}.*.*"], "max_msgs_per_subject": 1},
    RUNNING: {"subjects": [f"{subjects.RUNNING}.*"], "retention": "workqueue", "max_msgs_per_subject": 1},
}
ALL = tuple(_STREAMS)


def consumer_name(service: str, partition: int) -> str:
    return f"{service}-{partition}"


def consumers(service: str) -> list[tuple[str, str, str]]:
    """A service's consumers, one for each partition: stream, name and filter."""
    if service == WEBHOOKS:
        return [(DECISIONS, WEBHOOKS, "")]
    stream, root = {"ledger": (EVENTS, subjects.EVENTS), "policy": (SNAPSHOTS, subjects.SNAPSHOTS)}[service]
    tail = ">" if service == "ledger" else "*"
    return [(stream, consumer_name(service, each), f"{root}.{each}.{tail}") for each in range(subjects.PARTITIONS)]


async def provision(bus: Bus, replicas: int | None = None, retention_s: float | None = None) -> None:
    """Make what is missing. What exists keeps its data, and its replicas and retention unless they are given.

    A retention of 0 is for ever. It covers events and saved state; snapshots, pools and decisions are always kept.
    """
    default_replicas = 3 if bus.clustered else 1
    try:
        for name, config in _STREAMS.items():
            wanted = {"name": name, "storage": "file", **config}
            if retention_s is not None and name in (EVENTS, STATE):
                wanted |= {
                    "max_age": int(retention_s * 1e9),
                    "duplicate_window": int(min(retention_s or 120, 120) * 1e9),
                }
            try:
                await _patiently(bus, f"STREAM.CREATE.{name}", wanted | {"num_replicas": replicas or default_replicas})
            except Refused as refusal:
                if refusal.code != _NAME_IN_USE:
                    raise
                present = (await _patiently(bus, f"STREAM.INFO.{name}"))["config"]
                await _patiently(
                    bus, f"STREAM.UPDATE.{name}", present | wanted | ({"num_replicas": replicas} if replicas else {})
                )
    except NoResponders as error:
        raise BusError(f"NATS at {bus.address} has no JetStream for these credentials; turn it on") from error
    for stream, name, subject in [
        *consumers("ledger"),
        *consumers("policy"),
        (RUNNING, WATCH, ""),
        (BUDGETS, CHANGES, ""),
    ]:
        config = {
            "durable_name": name,
            "filter_subject": subject,
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT_S * 10**9,
            "max_ack_pending": -1 if name == WATCH else 4000,
        }
        await _patiently(bus, f"CONSUMER.CREATE.{stream}.{name}", {"stream_name": stream, "config": config})


async def _patiently(bus: Bus, name: str, body: object = None) -> dict[str, Any]:
    """A cluster that has just started has no leader yet."""
    deadline_s = time.monotonic() + _ELECTION_S
    while True:
        try:
            return await bus.api(name, body)
        except BusError as error:
            if not bus.may_pass(error) or bus.closed.is_set() or time.monotonic() > deadline_s:
                raise
        await asyncio.sleep(0.25)


async def provision_webhooks(bus: Bus, ack_wait_s: int, at_once: int) -> None:
    """It is made on first use and starts at new decisions, so that turning webhooks on sends no history."""
    config = {
        "durable_name": WEBHOOKS,
        "deliver_policy": "new",
        "ack_policy": "explicit",
        "ack_wait": ack_wait_s * 10**9,
        "max_ack_pending": at_once,
    }
    await bus.api(f"CONSUMER.CREATE.{DECISIONS}.{WEBHOOKS}", {"stream_name": DECISIONS, "config": config})


async def state(bus: Bus, stream: str) -> dict[str, Any]:
    """Among others: `messages`, `first_seq` and `last_seq`."""
    found: dict[str, Any] = (await bus.api(f"STREAM.INFO.{stream}"))["state"]
    return found


async def end_of(bus: Bus, stream: str) -> int:
    """The position of its last message."""
    return int((await state(bus, stream))["last_seq"])
