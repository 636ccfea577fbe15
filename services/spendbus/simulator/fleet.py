"""A made-up fleet for the dashboard's demo: a day of history, shared budgets, and agents that keep starting."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import replace

from spendbus import budgets
from spendbus.audit.imported import events_for
from spendbus.audit.spend import Spend, bucket_of
from spendbus.bus.connection import Write
from spendbus.errors import RunStopped
from spendbus.operate import operator_bus
from spendbus.prices import Prices
from spendbus.runner.meter import Meter
from spendbus.runner.own_loop import governing
from spendbus.settings import run_settings
from spendbus_events import codec, subjects
from spendbus_events.limits import Limits
from spendbus_events.runs import End, Start
from spendbus_events.usage import Tokens

_MODELS = ("claude-sonnet-4-6", "claude-sonnet-4-6", "claude-opus-4-6", "claude-haiku-4-5")
_TEAMS = ("web", "web", "data", "support")
_JOBS = ("fix-tests", "review", "triage", "migrate")
_AGENTS = 6
_PAST_RUNS = 120


async def run() -> None:
    """For ever."""
    draw = random.Random(7)
    await _make_history(draw)
    await budgets.set("org", limit_usd=600, window="month")
    await budgets.set("teams", limit_usd=40, window="day", per="team")
    async with asyncio.TaskGroup() as agents:
        for _ in range(_AGENTS):
            agents.create_task(_keep_working(draw))


def _labels(draw: random.Random) -> dict[str, str]:
    return {"team": draw.choice(_TEAMS), "job": draw.choice(_JOBS)}


async def _make_history(draw: random.Random) -> None:
    writes = []
    for began_s in sorted(time.time() - draw.triangular(900, 24 * 3600, 5 * 3600) for _ in range(_PAST_RUNS)):
        run_id, model, calls = f"{draw.getrandbits(64):016x}", draw.choice(_MODELS), draw.randint(5, 40)
        tokens = Tokens(input=2000 * calls, output=900 * calls, cache_read=30_000 * calls)
        cost_nano_usd = Prices().cost(model, tokens).nano_usd
        spend = Spend(run_id, bucket_of(began_s), model, tokens, cost_nano_usd, estimated=True)
        start = Start(limits=Limits(), runtime="custom", labels=_labels(draw), origin="demo")
        events = events_for(run_id, start, [spend], (began_s, began_s + 8 * calls), End(state="completed"), None)
        writes += [Write(subjects.of(event), codec.encode(event)) for event in events]
    async with operator_bus() as bus:
        await bus.append(writes)


async def _keep_working(draw: random.Random) -> None:
    while True:
        settings = replace(run_settings(budget_usd=draw.choice((1, 1, 2)), labels=_labels(draw)), origin="demo")
        model, obeys, pace_s = draw.choice(_MODELS), draw.random() < 0.6, draw.uniform(0.4, 1.6)
        with suppress(RunStopped):
            async with governing(Meter(settings)) as agent:
                for _ in range(draw.randint(15, 70)):
                    async with agent.call() as call:
                        await asyncio.sleep(pace_s * draw.uniform(0.5, 1.5))
                        usage = {"input_tokens": draw.randint(1000, 6000), "output_tokens": draw.randint(400, 2600)}
                        call.record(model=model, usage=usage)
                    if obeys and any("CRITICAL" in notice for notice in call.notices):
                        agent.save_state("Half of the work is done.")
                        break
        await asyncio.sleep(draw.uniform(0.5, 3))
