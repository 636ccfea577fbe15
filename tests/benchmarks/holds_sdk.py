"""A check of `holds` with the real SDK and CLI against the simulated provider, on a few seeds."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

from claude_agent_sdk import ClaudeAgentOptions

import spendbus
from spendbus.simulator.agents import PROMPT, Team
from spendbus.simulator.calls import MODEL, Billed, Reply
from spendbus.simulator.environment import agent_environment
from spendbus.simulator.provider import Provider
from spendbus_events.money import NANO_PER_USD
from tests.benchmarks import virtual
from tests.benchmarks.harness import Figure, own_bus

SEEDS = range(1_000, 1_004)
DELAY_S = 0.3


def measure():
    finite_teams = [virtual.team_under("sequences", seed, 5, 5 * NANO_PER_USD // 2) for seed in SEEDS]
    with own_bus() as folder:
        lost = []
        for number, team in enumerate(finite_teams):
            sides = (True, False) if number % 2 else (False, True)
            calls = {observe: _run(folder, team, budget_usd=5, observe=observe).calls for observe in sides}
            assert len(calls[True]) == len(calls[False]), "the two sides did different work"
            free_s, held_s = (calls[side][-1].at_s - calls[side][0].at_s + DELAY_S for side in (True, False))
            lost.append(held_s / free_s - 1)
        yield Figure("time lost, 5 subagents under half of $5: median", median(lost), "{:.1%}", 0.1)
        yield Figure("  each seed", ", ".join(f"{each:.1%}" for each in lost))
        for subagents in (5, 20):
            teams = [virtual.endless_team("sequences", seed, subagents) for seed in SEEDS]
            overshoots = [_run(folder, team, budget_usd=1).bill_usd - 1.15 for team in teams]
            yield Figure(f"overshoot, $1, {subagents} subagents", ", ".join(f"${each:.3f}" for each in overshoots))


def _run(folder, team, **run_options):
    home = Path(tempfile.mkdtemp(dir=folder))

    async def run(url):
        options = ClaudeAgentOptions(env=agent_environment(url, home), cwd=home, model=MODEL)
        with suppress(spendbus.BudgetExceeded):
            async for _ in spendbus.query(prompt=PROMPT, options=options, **run_options):
                pass

    with Provider(_script(team)) as provider:
        asyncio.run(run(provider.url))
    return provider


def _script(team):
    """Each agent makes its own steps' calls, and ends on the last."""
    names = ["root", *(f"part-{number}" for number in range(1, len(team)))]
    steps = dict(zip(names, team, strict=True))
    sources = {name: iter(own) for name, own in steps.items()}
    endless = Team(subagents=len(team) - 1)

    def script(request):
        own, step = steps[request.agent], next(sources[request.agent])
        last = isinstance(own, list) and request.turn + 1 == len(own)
        billed = Billed.costing(step.cost_nano_usd / NANO_PER_USD)
        return Reply("Done." if last else "", [] if last else endless(request).tools, billed, DELAY_S)

    return script
