"""What an operator does to runs: list them, look at one, abort one."""

import getpass
import socket
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from spendbus.bus import locate
from spendbus.bus.connection import Bus, Write
from spendbus.ledger import store
from spendbus.outcome import Outcome, outcome_of
from spendbus.runner.outbox import deliver_left_behind
from spendbus.settings import Site
from spendbus_events import codec, subjects
from spendbus_events.envelope import MAX_NAME_LENGTH
from spendbus_events.runs import AbortRequested, Request, RunEvent
from spendbus_events.snapshots import Snapshot

SOURCE = "spendbus/operator"


@asynccontextmanager
async def operator_bus() -> AsyncIterator[Bus]:
    """A connection to the bus that the settings name. It first delivers what dead runners on this host left behind."""
    site = Site.from_environment()
    async with await locate.connect(site, "operator") as bus:
        await deliver_left_behind(site, bus)
        yield bus


def whoami() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"[:MAX_NAME_LENGTH]


async def recent(bus: Bus, count: int, wanted: Callable[[Snapshot], bool]) -> list[Outcome]:
    """The runs that changed last, the latest to start first."""
    snapshots = await store.newest_snapshots(bus, count, wanted)
    saving = [snapshot.run_id for snapshot in snapshots if snapshot.state_sha256]
    states = dict(zip(saving, await store.saved_states(bus, saving), strict=True))
    outcomes = [outcome_of(snapshot, states.get(snapshot.run_id)) for snapshot in snapshots]
    return sorted(outcomes, key=lambda outcome: outcome.started_at, reverse=True)


async def look_up(bus: Bus, run_id: str) -> tuple[Outcome, list[RunEvent]]:
    """From the run's events, so it is current even when the ledger is not."""
    run, events = await store.with_events(bus, run_id)
    [state] = await store.saved_states(bus, [run_id])
    return outcome_of(run, state), events


async def request_abort(bus: Bus, run_id: str, by: str) -> None:
    event_id = f"{run_id}:abort_requested:{uuid.uuid4().hex}"
    event = AbortRequested(id=event_id, source=SOURCE, subject=run_id, time=datetime.now(UTC), data=Request(by))
    await bus.append([Write(subjects.of(event), codec.encode(event), message_id=event.id)])
