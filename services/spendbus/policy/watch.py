"""Noticing that a runner is gone.

Each running run has one message in a work queue, which comes round until the run ends or falls silent. A runner's
timer for pending decisions is its pulse, and every replica hears those.
"""

import time
from datetime import UTC, datetime
from typing import Any, Self

from cachetools import TTLCache

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Write
from spendbus.ledger import store
from spendbus.policy.ladder import SOURCE
from spendbus.settings import seconds_in
from spendbus_events import codec, subjects
from spendbus_events.runs import RunLost, Silence
from spendbus_events.snapshots import Snapshot

LOST_AFTER_S = seconds_in("SPENDBUS_LOST_AFTER_S", 60)
_MOST_RUNS = 200_000


def watch_write(run_id: str) -> Write:
    return Write(f"{subjects.RUNNING}.{run_id}", b"")


class Watch:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._listening_since_s = time.monotonic()
        self._heard: TTLCache[str, bool] = TTLCache(_MOST_RUNS, LOST_AFTER_S)

    @classmethod
    async def start(cls, bus: Bus) -> Self:
        watch = cls(bus)
        await bus.subscribe(f"{subjects.ASK}.pending.*", watch._hear)
        return watch

    async def _hear(self, pulse: Any) -> None:
        self._heard[_run_id(pulse.subject)] = True

    async def run(self) -> None:
        async for batch in pull.consume(self._bus, streams.RUNNING, streams.WATCH):
            snapshots = await store.snapshots(self._bus, [_run_id(delivery.subject) for delivery in batch])
            for delivery, snapshot in zip(batch, snapshots, strict=True):
                if snapshot and snapshot.state == "running":
                    if not self._silent(snapshot, delivery.stored_at_s):
                        await pull.put_off(self._bus, delivery, LOST_AFTER_S / 4)
                        continue
                    await self._bus.append([_lost(snapshot)])
                await pull.acknowledge(self._bus, [delivery])

    def _silent(self, snapshot: Snapshot, watched_since_s: float) -> bool:
        """An import or a late outbox brings old events, so their time alone proves no silence."""
        times_s = (snapshot.updated_at.timestamp(), watched_since_s)
        quiet_s = min(time.monotonic() - self._listening_since_s, *(abs(time.time() - at_s) for at_s in times_s))
        return quiet_s > LOST_AFTER_S and snapshot.run_id not in self._heard


def _run_id(subject: str) -> str:
    return subject.rpartition(".")[2]


def _lost(snapshot: Snapshot) -> Write:
    run_id, seq = snapshot.run_id, snapshot.last_seq
    event = RunLost(id=f"{run_id}:lost:{seq}", source=SOURCE, subject=run_id, time=datetime.now(UTC), data=Silence(seq))
    return Write(subjects.of(event), codec.encode(event), message_id=event.id)
