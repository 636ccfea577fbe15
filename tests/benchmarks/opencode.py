"""What spendbus adds to each call on OpenCode."""

import asyncio
import itertools
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import SkipTest

import httpx

import spendbus
from spendbus.simulator.agents import PROMPT, Team
from spendbus.simulator.environment import opencode_config, opencode_environment
from spendbus.simulator.provider import Provider
from tests.benchmarks.harness import Figure, own_bus

CALLS = 50
PAIRS = 9
_RUN_S = 60


def measure():
    if not shutil.which("opencode"):
        raise SkipTest("`opencode` is not on PATH")
    with own_bus() as folder:
        pairs = [_pair(folder, bare_first=number % 2 == 0) for number in range(PAIRS)]
    added_ms = [(governed_s - bare_s) * 1000 for bare_s, governed_s in pairs]
    yield Figure("bare OpenCode, a call", median(bare_s for bare_s, _ in pairs) * 1000, "{:.1f} ms")
    yield Figure("spendbus.opencode adds, a call", median(added_ms), "{:.2f} ms", 3)
    yield Figure("the pairs range over", f"{min(added_ms):.2f} to {max(added_ms):.2f} ms")


def _pair(folder, *, bare_first):
    call_s = {run: _call_s(folder, run) for run in ((_bare, _governed) if bare_first else (_governed, _bare))}
    return call_s[_bare], call_s[_governed]


def _call_s(folder, run):
    """The mean time from one call to the next."""
    home = Path(tempfile.mkdtemp(dir=folder))
    with Provider(Team(root_calls=CALLS)) as provider:
        run(home, opencode_environment(opencode_config(provider.url), home), provider)
    assert len(provider.calls) == CALLS, f"{run.__name__} made {len(provider.calls)} calls"
    gaps_s = [later.at_s - call.at_s for call, later in itertools.pairwise(provider.calls)]
    return sum(gaps_s) / len(gaps_s)


def _governed(home, env, _):
    async def run():
        await spendbus.opencode(prompt=PROMPT, cwd=home, env=env)

    asyncio.run(run())


def _bare(home, env, provider):
    """The same server with no plugin, left alone while it works."""
    password = secrets.token_urlsafe()
    env = os.environ | env | {"OPENCODE_SERVER_PASSWORD": password, "PWD": str(home)}
    command = ["opencode", "serve", "--hostname", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, env=env, cwd=home, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line)))
            with httpx.Client(base_url=f"{url}/api", auth=("opencode", password), timeout=_RUN_S) as api:
                session = api.post("session", json={"title": "bare", "location": {"directory": str(home)}})
                api.post(f"session/{session.json()['data']['id']}/prompt", json={"text": PROMPT}).raise_for_status()
            deadline_s = time.monotonic() + _RUN_S
            while len(provider.calls) < CALLS and time.monotonic() < deadline_s:
                time.sleep(0.1)
        finally:
            server.kill()
