"""Replay of a million events from a file and from the bus, and the commands that must stay quick beside them."""

import asyncio
import json
import os
import statistics
import tempfile
import time
import tracemalloc
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from spendbus.audit.replay import replay_bus, replay_file
from spendbus.bus import pull, streams
from spendbus.bus.connection import Write
from spendbus.ledger.fold import fold
from spendbus.ledger.projector import snapshot_write
from spendbus.policy.ladder import decide
from spendbus_events import codec, runs, subjects
from spendbus_events.limits import Limits
from spendbus_events.usage import Tokens, Usage
from tests.benchmarks.harness import Figure
from tests.support import commands
from tests.support.cluster import Cluster

EVENTS = int(os.environ.get("BENCHMARK_EVENTS") or 1_000_000)
RUN_EVENTS = 100
DAYS = 30
CALL_NANO_USD = 30_000_000


def run_of(number, began, length=RUN_EVENTS):
    run_id = f"run-{number:012}"

    def event(kind, seq, data):
        at = began + timedelta(seconds=5 * seq, microseconds=seq)
        return kind(id=f"{run_id}:{seq}", source="spendbus/runner", subject=run_id, time=at, seq=seq, data=data)

    def usage(calls):
        return Usage(
            model_key="claude-sonnet-4-6",
            returned_model="claude-sonnet-4-6",
            agent="root",
            tokens=Tokens(2000 * calls, 1600 * calls, cache_read=9000 * calls),
            cost_nano_usd=CALL_NANO_USD * calls,
            cost_source="provider",
        )

    return [
        event(runs.RunStarted, 1, runs.Start(limits=Limits(), labels={"team": f"t{number % 10}"})),
        *(event(runs.UsageReported, seq, usage(seq - 1)) for seq in range(2, length)),
        event(runs.RunEnded, length, runs.End(state="completed", cost_nano_usd=CALL_NANO_USD * (length - 2))),
    ]


def history(count, length=RUN_EVENTS):
    first = datetime.now(UTC) - timedelta(DAYS, hours=3)
    return (run_of(number, first + timedelta(DAYS * number / count), length) for number in range(count))


def write_export(path, count, length=RUN_EVENTS):
    decisions = []
    with path.open("wb") as file:
        for events in history(count, length):
            file.writelines(codec.encode(event) + b"\n" for event in events)
            decisions += decide(fold(events))
        file.writelines(codec.encode(decision) + b"\n" for decision in decisions)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def from_file(folder):
    path, decode = folder / "export.jsonl", msgspec.json.Decoder(codec.Known).decode

    def bare():
        with path.open("rb", buffering=1 << 17) as file:
            for line in file:
                decode(line)

    def replay():
        assert not replay_file(path).problems

    write_export(path, EVENTS // RUN_EVENTS)
    bare_s, replay_s = map(min, zip(*[(seconds(bare), seconds(replay)) for _ in range(2)], strict=True))
    yield Figure("file: bare msgspec decoding", bare_s, "{:.2f} s")
    yield Figure("file: replay", replay_s, "{:.2f} s")
    yield Figure("file: replay / bare", replay_s / bare_s, "{:.2f}x", at_most=4)
    peaks = []
    for length in (20, 200):
        write_export(path, 500, length)
        tracemalloc.start()
        replay()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    yield Figure("peak memory, 500 runs of 20 and of 200 events", " and ".join(f"{p / 1e6:.1f} MB" for p in peaks))


async def fill(cluster):
    """As the services would leave it. Their consumers are made again, past what is filled."""
    async with await cluster.connect("admin") as bus:
        consumers = [each for service in streams.SERVICES for each in streams.consumers(service)]
        configs = []
        for stream, name, _ in consumers:
            configs.append((await bus.api(f"CONSUMER.INFO.{stream}.{name}"))["config"])
            await bus.api(f"CONSUMER.DELETE.{stream}.{name}")
        position, writes = 0, []
        for events in history(EVENTS // RUN_EVENTS):
            run, subject = fold(events), subjects.of(events[0])
            run.position = position = position + len(events)
            writes += [Write(subject, codec.encode(event)) for event in events]
            writes += [snapshot_write(run, 0), *(Write(subjects.of(d), codec.encode(d)) for d in decide(run))]
            if len(writes) > 2000:
                await bus.append(writes)
                writes = []
        await bus.append(writes)
        for (stream, name, _), config in zip(consumers, configs, strict=True):
            body = {"stream_name": stream, "config": config | {"deliver_policy": "new"}}
            await bus.api(f"CONSUMER.CREATE.{stream}.{name}", body)


async def read_both_ways(cluster):
    async with await cluster.connect("operator") as bus:
        began = time.perf_counter()
        config = {"ack_policy": "none", "mem_storage": True, "filter_subject": f"{subjects.EVENTS}.>"}
        made = await bus.api(f"CONSUMER.CREATE.{streams.EVENTS}", {"stream_name": streams.EVENTS, "config": config})
        reader = await bus.client.jetstream().pull_subscribe_bind(made["name"], streams.EVENTS)
        left = EVENTS
        while left:
            left -= len(await reader.fetch(min(1000, left), timeout=30))
        bare_s = time.perf_counter() - began
        async for _ in pull.read(bus, streams.EVENTS, f"{subjects.EVENTS}.>"):
            pass
        pulled_s = time.perf_counter() - began - bare_s
        result = await replay_bus(bus)
        assert (result.events, result.problems) == (EVENTS, []), result.problems[:3]
        return bare_s, pulled_s, time.perf_counter() - began - bare_s - pulled_s


def from_bus(folder):
    cluster = Cluster(folder / "cluster", services=())
    path = cluster.folder / "nats.conf"
    synced = path.read_text()
    config = json.loads(synced)
    del config["jetstream"]["sync_interval"]
    path.write_text(json.dumps(config, indent=1))
    with cluster:
        asyncio.run(fill(cluster))
        server = cluster.processes.pop("nats")
        server.terminate()
        server.wait()
        path.write_text(synced)
        cluster.start("nats")
        bare_s, pulled_s, replay_s = asyncio.run(read_both_ways(cluster))
        yield Figure("bus: bare nats-py read", bare_s, "{:.2f} s")
        yield Figure("bus: our own reader alone", pulled_s, "{:.2f} s")
        yield Figure("bus: replay", replay_s, "{:.2f} s")
        yield Figure("bus: replay / bare", replay_s / bare_s, "{:.2f}x", at_most=1 / 0.7)
        day = f"{datetime.now(UTC) - timedelta(1):%Y-%m-%d}"
        environment = cluster.environment("operator")
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        for arguments in (["runs"], ["show", f"run-{7:012}"], ["report", "--since", day, "--until", day]):

            def command(arguments=arguments):
                done = commands.spendbus(*arguments, env=environment)
                assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr

            command()
            median_s = statistics.median(seconds(command) for _ in range(3))
            yield Figure(f"spendbus {arguments[0]}", median_s, "{:.2f} s", at_most=1)


def measure():
    with tempfile.TemporaryDirectory() as folder:
        yield from from_file(Path(folder))
        yield from from_bus(Path(folder))
