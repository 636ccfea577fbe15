"""What spendbus adds to a run, in time and memory."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import spendbus
from spendbus.bus import embedded
from spendbus.simulator.agents import PROMPT, Team
from spendbus.simulator.calls import MODEL
from spendbus.simulator.environment import agent_environment
from spendbus.simulator.provider import Provider
from tests.benchmarks.harness import Figure, own_bus

CALLS = 50
PAIRS = 15
METER_CALLS = 2_000

# The same program on both sides, but for where `query` comes from.
_PROGRAM = """
import asyncio, json, sys
from claude_agent_sdk import ClaudeAgentOptions
from {package} import query

async def main():
    async for _ in query(prompt=sys.argv[1], options=ClaudeAgentOptions(**json.loads(sys.argv[2]))):
        pass

asyncio.run(main())
"""


def measure():
    with own_bus() as folder:
        pairs = [_pair(folder, bare_first=number % 2 == 0) for number in range(PAIRS + 1)][1:]  # One warms up.
        bare_call_s, bare_rest_s, added_call_s, added_rest_s = map(median, zip(*pairs, strict=True))
        yield Figure("bare SDK, a call", bare_call_s * 1000, "{:.1f} ms")
        yield Figure("bare SDK, the rest of a run", bare_rest_s, "{:.2f} s")
        yield Figure("spendbus.query adds, a call", added_call_s * 1000, "{:.2f} ms", 2)
        yield Figure("spendbus.query adds, a run", added_rest_s, "{:.3f} s", 0.2)
        command = [Path(sys.executable).with_name("spendbus"), "--help"]
        yield Figure("spendbus --help", median(_process_s(command) for _ in range(PAIRS)), "{:.3f} s", 0.3)
        yield Figure("idle embedded stack, RSS", _idle_bytes() / 1e6, "{:.0f} MB", 140)
        call_s = median(asyncio.run(_meter_call_s()) for _ in range(3))
        yield Figure("spendbus.meter adds, a call", call_s * 1000, "{:.2f} ms")
        yield Figure("spendbus.meter, calls a second", 1 / call_s, "{:,.0f}")


def _pair(folder, *, bare_first):
    packages = ["claude_agent_sdk", "spendbus"]
    times = {package: _run(folder, package) for package in (packages if bare_first else reversed(packages))}
    (bare_call_s, bare_rest_s), (call_s, rest_s) = (times[package] for package in packages)
    return bare_call_s, bare_rest_s, call_s - bare_call_s, rest_s - bare_rest_s


def _run(folder, package):
    """The mean time from one call to the next, and the rest of the process's life."""
    home = Path(tempfile.mkdtemp(dir=folder))
    with Provider(Team(root_calls=CALLS)) as provider:
        options = {"env": agent_environment(provider.url, home), "cwd": str(home), "model": MODEL}
        whole_s = _process_s([sys.executable, "-c", _PROGRAM.format(package=package), PROMPT, json.dumps(options)])
    assert len(provider.calls) == CALLS, f"{package} made {len(provider.calls)} calls"
    gaps_s = [later.at_s - call.at_s for call, later in itertools.pairwise(provider.calls)]
    return sum(gaps_s) / len(gaps_s), whole_s - sum(gaps_s)


def _process_s(command):
    began_s = time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - began_s


def _idle_bytes():
    host = psutil.Process(embedded.find(Path(os.environ["SPENDBUS_HOME"])).pid)
    return sum(process.memory_info().rss for process in [host, *host.children(recursive=True)])


async def _meter_call_s():
    """Calls that take no time of their own. The run's start, and the flush of all its events, count too."""
    began_s = time.perf_counter()
    async with spendbus.meter(budget_usd=1_000) as run:
        for _ in range(METER_CALLS):
            async with run.call() as call:
                await asyncio.sleep(0)
                call.record(model=MODEL, usage={"input_tokens": 2_000, "output_tokens": 500})
    return (time.perf_counter() - began_s) / METER_CALLS
