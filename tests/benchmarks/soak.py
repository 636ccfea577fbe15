"""Each service's memory over half an hour of runs that start, climb the ladder under shared budgets, and end."""

import asyncio
import itertools
import os
import time
from contextlib import suppress
from unittest.mock import patch

import psutil

import spendbus
from tests.benchmarks.harness import Figure, own_bus
from tests.support.cluster import Cluster
from tests.support.dashboard import Dashboard

MINUTES = float(os.environ.get("SOAK_MINUTES") or 30)
AGENTS, CALL_S = 10, 0.25


def measure():
    with own_bus() as folder, Cluster(folder / "bus") as cluster, Dashboard(cluster.environment("service")) as web:
        pids = {name: each.pid for name, each in cluster.processes.items()} | {
            "web": web.process.pid,
            "runners": os.getpid(),
        }
        with patch.dict(os.environ, cluster.environment("operator")):
            runs, samples = asyncio.run(_soak(pids))
    yield Figure("runs", runs, "{:,}")
    for name in pids:
        sizes = [sample[name] for sample in samples]
        yield Figure(f"{name}, at each sixth of the time", " ".join(f"{size / 1e6:.1f}" for size in sizes) + " MB")
        if name != "nats":
            yield Figure(f"{name}, the end over the middle", sizes[-1] / sizes[2], "{:.2f}x", 1.1)


async def _soak(pids):
    await spendbus.budgets.set("org", limit_usd=1e6, window="month")
    await spendbus.budgets.set("each", limit_usd=1e4, per="user", window="day")
    numbers, samples, began_s = itertools.count(), [], time.monotonic()

    async def agent():
        for number in numbers:
            with suppress(spendbus.BudgetExceeded):
                async with spendbus.meter(budget_usd=0.5, labels={"user": f"user-{number % 50}"}) as run:
                    for _ in range(5 + number % 20):
                        async with run.call() as call:
                            await asyncio.sleep(CALL_S)
                            call.record(model="claude-sonnet-4-6", usage={"input_tokens": 2000, "output_tokens": 1600})

    async with asyncio.TaskGroup() as group:
        agents = [group.create_task(agent()) for _ in range(AGENTS)]
        for sixth in range(1, 7):
            await asyncio.sleep(began_s + sixth * MINUTES * 10 - time.monotonic())
            samples.append({name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()})
        for each in agents:
            each.cancel()
    return next(numbers), samples
