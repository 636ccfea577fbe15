"""Every command, library call and HTTP route, on an empty store, a usual one and one ten times that size."""

import asyncio
import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import spendbus
from spendbus.bus import lag, streams
from spendbus.bus.connection import Write
from spendbus_events import codec, subjects
from tests.benchmarks.audit import history
from tests.benchmarks.harness import Figure, own_bus
from tests.support import commands
from tests.support.cluster import Cluster
from tests.support.dashboard import Dashboard
from tests.support.waiting import eventually

RUNS = (0, 1000, 10_000)
RUN_EVENTS = 20
COMMANDS = (
    "runs",
    "show RUN",
    "status",
    "budget list",
    "budget show each",
    "budget set each --limit 2000",
    "report",
    "report --since 1d --by model,label:team",
    "suggest",
    "replay",
    "replay --budget 0.2",
    "export",
    "provision",
    "backup FOLDER",
)
ROUTES = ("/", "/api/runs", "/api/runs/RUN", "/api/spend?range=30d&by=label:team", "/api/budgets", "/metrics")


def measure():
    with own_bus():
        by_size = [dict(_times_s(count)) for count in RUNS]
    for name in by_size[0]:
        yield Figure(name, " / ".join(f"{times_s[name] * 1000:,.0f}" for times_s in by_size) + " ms")
    yield Figure(
        "the most that ten times the runs costs", max(by_size[2][n] / by_size[1][n] for n in by_size[0]), "{:.1f}x", 10
    )


def _times_s(count):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder) / "bus", services=["all"]) as cluster:
        with patch.dict(os.environ, cluster.environment("operator")):
            asyncio.run(_fill(cluster, count))
            yield "budgets.set, a new budget", _s(asyncio.run, spendbus.budgets.set("each", limit_usd=1e5, per="team"))
            run_id = asyncio.run(_run())
            yield "budgets.show", _s(asyncio.run, spendbus.budgets.show("each"))
            yield "meter, a run of one call", _s(asyncio.run, _run())
            _command("runs")  # It compiles the bytecode.
            for line in COMMANDS:
                yield line, _s(_command, line.replace("RUN", run_id).replace("FOLDER", f"{folder}/backup"))
        with Dashboard(cluster.environment("service")) as web:
            for route in ROUTES:
                yield f"GET {route}", _s(_get, web, route.replace("RUN", run_id))


async def _fill(cluster, count):
    async with await cluster.connect("operator") as bus:
        writes = [Write(subjects.of(each), codec.encode(each)) for run in history(count, RUN_EVENTS) for each in run]
        for first in range(0, len(writes), 1000):
            await bus.append(writes[first : first + 1000])

        async def settled():
            return not any([await lag.of(bus, service) for service in streams.SERVICES])

        await eventually(settled, timeout_s=300)


async def _run():
    async with spendbus.meter() as run, run.call() as call:
        call.record(model="claude-sonnet-4-6", usage={"input_tokens": 2000, "output_tokens": 500})
    return run.run_id


def _command(line):
    done = commands.finish(commands.start(*line.split(), stdout=subprocess.DEVNULL))
    assert done.returncode == 0, (line, done.stderr)


def _get(web, route):
    with web.open(route) as response:
        assert response.status == 200 and response.read(), route


def _s(work, *arguments):
    began_s = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began_s
