"""What a dollar means on every runtime. The simulator's bill is the truth."""

import itertools
import random

import pytest

from spendbus.simulator.agents import Team, is_compaction
from spendbus.simulator.calls import Billed
from tests.support.commands import spendbus_json
from tests.support.world import log_lines

LEVELS = ["info", "warning", "critical", "exhausted"]
SHAPES = [(0, False), (5, False), (5, True), (20, False), (20, True)]
shapes = pytest.mark.parametrize(("subagents", "background"), SHAPES)


def varied(seed=1):
    draw = random.Random(seed).randrange
    return lambda _: Billed(draw(1, 900), draw(1, 900), draw(9000), draw(900), draw(900))


def filling_the_context(request):
    """$0.03 like any other call, but every sixth comes with a full context."""
    full = request.turn % 6 == 3 and not is_compaction(request)
    return Billed(input=0, output=1, cache_read=99_950) if full else Billed()


@shapes
def test_the_cost_equals_the_bill(world, subagents, background):
    provider = world.script(Team(subagents, background, root_calls=4, subagent_calls=3, billed=varied()))
    outcome = world.run("--budget", 50)
    assert (outcome["status"], outcome["state"], outcome["incomplete"]) == (0, "completed", False)
    assert len({call.request.agent for call in provider.calls} - {"side"}) == 1 + subagents
    assert outcome["cost_usd"] == pytest.approx(provider.bill_usd, abs=1e-6)
    assert outcome["tokens"]["output"] == sum(call.reply.billed.output for call in provider.calls)
    assert spendbus_json("show", outcome["run_id"])["cost_usd"] == outcome["cost_usd"]
    [line] = log_lines(outcome["stderr"], "run_completed")
    assert (line["cost_usd"], line["budget_exceeded"]) == (outcome["cost_usd"], False)


@shapes
def test_an_agent_that_never_stops_is_stopped_within_one_call(world, subagents, background):
    provider = world.script(Team(subagents, background, delay_s=0.01))
    outcome = world.run("--budget", 1)
    assert 1.15 <= provider.bill_usd < 1.18
    assert outcome["cost_usd"] == pytest.approx(provider.bill_usd, abs=1e-6)
    assert (outcome["status"], outcome["state"], outcome["reason"]) == (3, "failed", "budget_exceeded")
    assert outcome["budget_exceeded"] and not outcome["incomplete"]
    assert not any(character.isdigit() for character in outcome["public_message"])
    [line] = log_lines(outcome["stderr"], "run_completed")
    assert line["budget_exceeded"] is True


@pytest.mark.parametrize("subagents", [0, 2])
def test_compaction_is_counted_and_gated(world, subagents):
    provider = world.script(Team(subagents, billed=filling_the_context))
    world.compact_early()
    outcome = world.run("--budget", 1)
    compacted = {call.request.agent for call in provider.calls if is_compaction(call.request)}
    assert len(compacted) > subagents - 1 and compacted
    assert 1.15 <= provider.bill_usd < 1.18
    assert (outcome["status"], outcome["cost_usd"]) == (3, pytest.approx(provider.bill_usd, abs=1e-6))


def test_finishing_on_the_call_that_crosses_the_limit_is_completed(world):
    provider = world.script(Team(root_calls=4))
    outcome = world.run("--budget", 0.1)
    assert (outcome["status"], outcome["state"], outcome["result"]) == (0, "completed", "Done.")
    assert outcome["cost_usd"] == provider.bill_usd == 0.12


def test_each_notice_is_in_the_very_next_request_once(world):
    provider = world.script(Team())
    outcome = world.run("--budget", 1)
    assert outcome["notices"] == LEVELS
    spent_before = [0, *itertools.accumulate(call.reply.billed.cost_nano_usd for call in provider.calls)]
    for level, percent in zip(LEVELS, (50, 75, 90, 100), strict=True):
        due = next(index for index, spent in enumerate(spent_before) if spent >= percent * 10**7)
        counts = [call.request.text.count(f"COST BUDGET {level.upper()}: {percent}%") for call in provider.calls]
        assert counts == [0] * due + [1] * (len(counts) - due)
    assert "$" not in provider.calls[-1].request.text.partition("COST BUDGET INFO")[2]


@pytest.mark.parametrize("background", [False, True])
def test_every_working_agent_hears_each_notice_once(world, background):
    provider = world.script(Team(3, background, delay_s=0.02))
    world.run("--budget", 2)
    for agent in ("root", "part-1", "part-2", "part-3"):
        calls = [call for call in provider.calls if call.request.agent == agent]
        for level in LEVELS if agent == "root" else LEVELS[:2]:
            assert calls[-1].request.text.count(f"COST BUDGET {level.upper()}") == 1, (agent, level)
        # Calls in flight may not have been counted yet: at most one for each of the four agents.
        late = [call for call in calls if provider.calls.index(call) >= 34 + 4]
        assert all("COST BUDGET INFO" in call.request.text for call in late)


@pytest.mark.parametrize(("subagents", "background"), [(0, False), (20, False), (20, True)])
def test_a_root_that_obeys_saves_its_state_and_resume_hands_it_on(world, subagents, background):
    state = 'Half done: "quotes", ünïcode and\na second line.'
    world.script(Team(subagents, background, saves_at="exhausted", state=state, delay_s=0.01))
    first = world.run("--budget", 1, "--label", "team=web")
    assert (first["status"], first["state"], first["saved_state"]) == (0, "completed", state)
    assert first["cost_usd"] == pytest.approx(world.provider.bill_usd, abs=1e-6)

    provider = world.script(Team(root_calls=2))
    second = world.run("--budget", 1, "--resume", first["run_id"])
    assert "Half done" in provider.calls[0].request.text and "a second line" in provider.calls[0].request.text
    assert (second["cost_usd"], second["notices"], second["labels"]) == (provider.bill_usd, [], {"team": "web"})


def test_an_unknown_model_is_unpriced_and_ended_by_the_timeout(world):
    provider = world.script(Team(delay_s=0.02))
    outcome = world.run("--budget", 0.1, "--timeout", "2s", model="mystery-1")
    assert (outcome["status"], outcome["state"], outcome["cost_usd"]) == (124, "timed_out", 0)
    assert (outcome["notices"], outcome["unpriced_models"]) == (["inactive"], ["mystery-1"])
    assert len(provider.calls) > 5
    assert [line["model"] for line in log_lines(outcome["stderr"], "COST BUDGET INACTIVE")] == ["mystery-1"]


def test_priced_spend_is_enforced_beside_an_unknown_model(world):
    provider = world.script(Team(2, subagent_calls=3))
    world.put_subagents_on("mystery-1")
    outcome = world.run("--budget", 0.2)
    priced = [call for call in provider.calls if call.request.model != "mystery-1"]
    assert len(provider.calls) - len(priced) == 6
    assert (outcome["status"], outcome["cost_usd"], len(priced)) == (3, 0.24, 8)
    assert (outcome["notices"].count("inactive"), outcome["unpriced_models"]) == (1, ["mystery-1"])


def test_a_supplied_price_is_enforced(world, tmp_path):
    (prices := tmp_path / "prices.toml").write_text('[models."mystery-1"]\ninput = 3\noutput = 15\ncache_read = 0.3\n')
    provider = world.script(Team())
    outcome = world.run("--budget", 0.2, "--prices", prices, model="mystery-1")
    assert (outcome["status"], outcome["unpriced_models"]) == (3, [])
    assert outcome["cost_usd"] == provider.bill_usd == 0.24


def test_on_unpriced_stop(world):
    provider = world.script(Team())
    outcome = world.run("--on-unpriced", "stop", model="mystery-1")
    assert (outcome["status"], outcome["reason"], len(provider.calls)) == (3, "unpriced_model", 1)


def test_observe_decides_but_never_tells_or_stops(world):
    provider = world.script(Team(root_calls=12))
    outcome = world.run("--budget", 0.2, "--observe")
    assert (outcome["state"], outcome["cost_usd"], outcome["notices"]) == ("completed", 0.36, LEVELS)
    assert "COST BUDGET" not in provider.calls[-1].request.text
