"""Real agents under a shared budget."""

import asyncio
import secrets
import threading
from contextlib import ExitStack

import pytest

import spendbus
from spendbus import budgets
from spendbus.operate import operator_bus
from spendbus.policy import pool_store
from spendbus.policy.budget_log import BudgetLog
from spendbus.simulator.agents import PROMPT, Team
from tests.integration.loops import pay
from tests.support.commands import spendbus_json
from tests.support.waiting import eventually, until
from tests.support.world import World


@pytest.fixture
def team(home):
    """A $1 budget, and the value of the label that it matches."""
    name = f"team-{secrets.token_hex(4)}"
    spendbus_json("budget", "set", name, "--limit", 1, "--match", f"team={name}")
    yield name
    asyncio.run(budgets.remove(name))


@pytest.mark.usefixtures("opencode")
@pytest.mark.slow
def test_eight_agents_with_subagents_stop_within_one_call(team, tmp_path):
    with ExitStack() as stack:
        worlds = [
            stack.enter_context(World(tmp_path / str(number), runtime))
            for number, runtime in enumerate(["claude", "opencode"] * 4)
        ]
        all_began = threading.Event()

        def after_all_began(script):
            """Or the first to be up would spend it all alone."""
            return lambda request: all_began.wait(90) and script(request)

        providers = [
            world.script(after_all_began(Team(2, background=number >= 4, delay_s=0.02)))
            for number, world in enumerate(worlds)
        ]
        processes = [world.start("--label", f"team={team}") for world in worlds]
        try:
            until(lambda: asyncio.run(_at_the_gate(team)) == len(worlds), 90)
        finally:
            all_began.set()
            outcomes = [world.finish(process) for world, process in zip(worlds, processes, strict=True)]
        assert 1.15 <= sum(provider.bill_nano_usd for provider in providers) / 1e9 < 1.18
        for world, outcome in zip(worlds, outcomes, strict=True):
            assert (outcome["status"], outcome["reason"]) == (3, "budget_exceeded")
            assert outcome["cost_usd"] == pytest.approx(world.provider.bill_usd, abs=1e-6) and outcome["cost_usd"]
            assert not world.processes()
        delegated = [world for world in worlds if any("part" in call.request.agent for call in world.provider.calls)]
        assert {world.runtime for world in delegated} == {"claude", "opencode"}


async def _at_the_gate(team):
    async with operator_bus() as bus:
        budget = (await BudgetLog(bus).refresh()).budgets[team]
        [pool] = await pool_store.read(bus, [budget.terms(None, 0).scope])
    return sum(bool(share.lease or share.wait) for share in pool.shares.values())


@pytest.mark.anyio
async def test_a_spent_budget_refuses_a_run_before_it_spends(team, world):
    async with spendbus.meter(labels={"team": team}) as run:
        await pay(run, 1)

    async def counted():
        return (await budgets.show(team)).spent_usd == 1

    await eventually(counted)
    provider = world.script(Team())
    outcome = world.run("--label", f"team={team}")
    assert (outcome["status"], outcome["reason"], outcome["cost_usd"]) == (3, "budget_exceeded", 0)
    assert team in outcome["error"] and team not in outcome["public_message"]
    if world.runtime == "claude":
        with pytest.raises(spendbus.BudgetExceeded) as stop:
            async for message in spendbus.query(prompt=PROMPT, options=world.options(), labels={"team": team}):
                pytest.fail(f"a refused run gave {message}")
        assert team in stop.value.outcome.error
    assert not provider.calls
