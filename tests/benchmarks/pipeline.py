"""The ledger and the policy beside the floor that bare nats-py sets, on one server that syncs each write."""

import asyncio
import itertools
import multiprocessing
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

import nats

from spendbus.bus import lag
from spendbus.bus.connection import Write
from spendbus.ledger import store
from spendbus_events import codec, subjects
from spendbus_events.limits import Limits
from spendbus_events.runs import RunStarted, Start, UsageReported
from spendbus_events.usage import Tokens, Usage
from tests.benchmarks.harness import Figure, percentile
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

ROUNDS, PROBES, LOAD, LOADED_RUNS = 4, 300, 2000, 500
LIVE_RUNS, BACKLOG = 5000, 100_000
_forking = multiprocessing.get_context("fork")


def measure():
    for name, rate in (("idle", 0), (f"at {LOAD:,} events/s", LOAD)):
        ours, bare = [], []
        for _ in range(ROUNDS):
            ours += _delays_s(rate, bare=False)
            bare += _delays_s(rate, bare=True)
        for percent in (50, 99):
            mine, floor = percentile(ours, percent), percentile(bare, percent)
            yield Figure(f"usage to abort / three hops, p{percent}, {name}", f"{mine * 1e3:.2f} / {floor * 1e3:.2f} ms")
            yield Figure(f"ratio, p{percent}, {name}", mine / floor, "{:.2f}", 1.5)
    with _new_bus([]) as cluster:
        ours, bare = asyncio.run(_drain_rates(cluster))
    yield Figure("events a second, projected / only acknowledged", f"{ours:,.0f} / {bare:,.0f}")
    yield Figure("time for an event, ratio", bare / ours, "{:.2f}", 2)


@contextmanager
def _new_bus(services):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder) / "bus", services) as cluster:
        yield cluster


def event(run_id, seq, usd=0.001):
    envelope = {
        "id": f"{run_id}:{seq}",
        "source": "benchmark",
        "subject": run_id,
        "time": datetime.now(UTC),
        "seq": seq,
    }
    if seq == 1:
        made = RunStarted(**envelope, data=Start(limits=Limits(), labels={"team": "web"}))
    else:
        tokens = Tokens(input=2000 * seq, output=500 * seq, cache_read=10_000 * seq)
        made = UsageReported(
            **envelope,
            data=Usage(model_key="m", tokens=tokens, cost_nano_usd=round(usd * seq * 1e9), cost_source="provider"),
        )
    return Write(subjects.of(made), codec.encode(made), message_id=made.id)


@contextmanager
def _apart(work, *arguments):
    """In a process of its own, from when it says that it is ready."""
    ready = _forking.Event()
    process = _forking.Process(target=lambda: asyncio.run(work(ready, *arguments)))
    process.start()
    try:
        assert ready.wait(60)
        yield
    finally:
        process.kill()
        process.join()


async def _admin(cluster):
    return await nats.connect(cluster.url, nkeys_seed=str(cluster.creds("admin")))


async def _relay(ready, cluster):
    """Three streams. Every message goes on to the second, as to a snapshot, and only probes to the third."""
    client = await _admin(cluster)
    jetstream = client.jetstream()
    for hop in "123":
        await jetstream.add_stream(name=f"HOP{hop}", subjects=[f"hop{hop}.>"])

    async def first(message):
        await client.publish(f"hop2{message.subject[4:]}", message.data)
        await message.ack()

    async def second(message):
        if "probe" in message.subject:
            await client.publish(f"hop3{message.subject[4:]}", message.data)
        await message.ack()

    await jetstream.subscribe("hop1.>", cb=first, manual_ack=True, durable="first")
    await jetstream.subscribe("hop2.>", cb=second, manual_ack=True, durable="second")
    ready.set()
    await asyncio.Future()


async def _load(ready, cluster, rate, bare):
    bus, tick_s = await cluster.connect("admin"), 0.005
    writes = (event(f"load-{number}", seq) for seq in itertools.count(1) for number in range(LOADED_RUNS))
    began_s = time.perf_counter()
    for tick in itertools.count():
        for write in itertools.islice(writes, int(rate * tick_s)):
            await bus.send(f"hop1.{write.subject[-8:].strip('.')}" if bare else write.subject, write.data)
        if tick * tick_s > 1:
            ready.set()
        await asyncio.sleep(began_s + (tick + 1) * tick_s - time.perf_counter())


def _delays_s(rate, bare):
    """On a new server, so that what one side leaves behind does not slow the other."""
    with (
        _new_bus([] if bare else ["all"]) as cluster,
        _apart(_relay, cluster) if bare else nullcontext(),
        _apart(_load, cluster, rate, bare),
    ):
        return asyncio.run(_probe(cluster, "probe", bare))


async def _probe(cluster, name, bare):
    client, heard, delays_s = await _admin(cluster), asyncio.Queue(), []

    async def hear(_):
        heard.put_nowait(time.perf_counter())

    if bare:
        await client.jetstream().subscribe(f"hop3.{name}", cb=hear)
    else:
        await client.subscribe(f"{subjects.LIVE}.command.run.>", cb=hear)
    for number in range(PROBES):
        for seq in (1, 2):
            write = event(f"{name}-{number}", seq, usd=10)
            subject = (f"hop1.{name}" if seq == 2 else "hop1.start") if bare else write.subject
            await asyncio.sleep(0.01)
            began_s = time.perf_counter()
            await client.request(subject, write.data, timeout=30)
        delays_s.append(await asyncio.wait_for(heard.get(), 60) - began_s)
    await client.close()
    return delays_s


async def _drain_rates(cluster):
    async with await cluster.connect("admin") as bus:
        for seq in range(1, BACKLOG // LIVE_RUNS + 1):
            for first in range(0, LIVE_RUNS, 1000):
                await bus.append([event(f"run-{number}", seq) for number in range(first, first + 1000)])

        async def drained():
            await asyncio.sleep(0.05)
            return not await lag.of(bus, "ledger")

        cluster.start("ledger")
        began_s = time.perf_counter()
        await eventually(drained, timeout_s=300)
        ours = BACKLOG / (time.perf_counter() - began_s)
        runs = await store.snapshots(bus, [f"run-{number}" for number in range(LIVE_RUNS)])
        assert sum(run.last_seq for run in runs) == BACKLOG
    client = await _admin(cluster)
    subscription = await client.jetstream().pull_subscribe(f"{subjects.EVENTS}.>", "bare")
    began_s, count = time.perf_counter(), 0
    while count < BACKLOG:
        with suppress(TimeoutError):
            for message in await subscription.fetch(min(1000, BACKLOG - count)):
                await message.ack()
                count += 1
    await client.flush()
    bare = BACKLOG / (time.perf_counter() - began_s)
    await client.close()
    return ours, bare
