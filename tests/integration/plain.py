"""A runner that knows only the wire contract: nats-py, and JSON written out."""

import json
import secrets
import zlib
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import nats

from spendbus.bus import lag, streams
from spendbus.ledger import store
from tests.support.waiting import eventually

CENT = 10**7


class PlainRun:
    def __init__(self, client, at=None):
        self.id = secrets.token_hex(8)
        self.heard = []
        self._client = client
        self.at = at or datetime.now(UTC)

    async def listen(self):
        async def hear(message):
            data = json.loads(message.data)["data"]
            self.heard.append(data.get("level") or data["reason"])

        for kind in ("notice", "command"):
            await self._client.subscribe(f"spendbus.v1.live.{kind}.run.{self.id}.*", cb=hear)
        return self

    async def send(self, payload):
        subject = f"spendbus.v1.events.{zlib.crc32(self.id.encode()) % 8}.run.{self.id}"
        assert "error" not in json.loads((await self._client.request(subject, payload, timeout=10)).data)

    async def event(self, seq, kind, data):
        envelope = {"specversion": "1.0", "id": f"{self.id}:{seq}", "source": "plain", "subject": self.id}
        more = {"type": f"spendbus.run.{kind}.v1", "time": self.at.isoformat(), "seq": seq, "data": data}
        await self.send(json.dumps(envelope | more).encode())

    async def start(self, budget_cents=100, **more):
        await self.event(1, "started", {"limits": {"budget_nano_usd": budget_cents * CENT}, **more})

    async def spend(self, seq, cents):
        await self.event(seq, "usage", {"model_key": "m", "cost_nano_usd": cents * CENT, "cost_source": "provider"})


@asynccontextmanager
async def runner_client(cluster):
    async with await nats.connect(cluster.url, nkeys_seed=str(cluster.creds("runner"))) as client:
        yield client


async def settled(bus):
    async def idle():
        return not any([await lag.of(bus, service) for service in streams.SERVICES])

    await eventually(idle)


async def snapshot_when(bus, run_id, condition):
    async def found():
        [snapshot] = await store.snapshots(bus, [run_id])
        return snapshot if snapshot and condition(snapshot) else None

    return await eventually(found)
