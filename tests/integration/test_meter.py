import asyncio
import subprocess
import sys

import pytest

import spendbus
from spendbus.runner.outbox import folder_of
from spendbus.settings import Site
from tests.integration.loops import TOKENS, pay
from tests.support.commands import spendbus_json

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("home")]

LEVELS = ["info", "warning", "critical", "exhausted"]


async def test_each_notice_reaches_the_next_call_once_and_the_hard_limit_stops_the_loop():
    handed, told = [], []
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        async with spendbus.meter(budget_usd=1, on_notice=told.append) as run:
            for usd in (0.5, 0.25, 0.15, 0.1, 0.01, 0.14, 1):
                handed.append(await pay(run, usd))

    assert handed == [[], *([level] for level in LEVELS), []]
    assert [notice.level for notice in told] == LEVELS
    assert "$" not in str(stop.value)
    shown = spendbus_json("show", run.run_id)
    assert (shown["state"], shown["reason"], shown["notices"]) == ("failed", "budget_exceeded", LEVELS)
    assert shown["cost_usd"] == stop.value.outcome.cost_usd == 1.15


async def test_finishing_on_the_call_that_crosses_the_limit_is_completed():
    async with spendbus.meter(budget_usd=1) as run:
        await pay(run, 2)
    assert (run.outcome.state, run.outcome.budget_exceeded) == ("completed", False)


async def test_concurrent_calls_narrow_near_the_limit_and_overshoot_by_less_than_one():
    in_flight, widths = set(), []

    async def work(name):
        while True:
            async with run.call(max_cost_usd=0.1) as call:
                in_flight.add(name)
                widths.append(len(in_flight))
                await asyncio.sleep(0)
                in_flight.remove(name)
                call.record(model="m", usage=TOKENS, cost_usd=0.1)

    with pytest.raises(spendbus.BudgetExceeded):
        async with spendbus.meter(budget_usd=1) as run, asyncio.TaskGroup() as group:
            for name in range(20):
                group.create_task(work(name))

    assert (len(widths), max(widths), widths[-1]) == (12, 11, 1)
    assert (run.outcome.cost_usd, run.outcome.incomplete) == (1.2, False)


async def test_a_refused_subagent_leaves_the_root_its_grace():
    async with spendbus.meter(budget_usd=1) as run:
        await pay(run, 1, subagent="a")
        with pytest.raises(spendbus.BudgetExceeded):
            await pay(run, 1, subagent="a")
        assert await pay(run, 0.1) == ["exhausted"]
    assert run.outcome.state == "completed"


async def test_the_timeout_cuts_a_call_and_marks_the_cost():
    with pytest.raises(spendbus.RunStopped):
        async with spendbus.meter(timeout_s=0.1) as run, run.call():
            await asyncio.Event().wait()
    assert (run.outcome.state, run.outcome.budget_exceeded, run.outcome.incomplete) == ("timed_out", False, True)


async def test_an_operator_aborts_a_call_in_flight():
    with pytest.raises(spendbus.RunStopped):
        async with spendbus.meter() as run, run.call():
            aborting = asyncio.create_task(asyncio.to_thread(spendbus_json, "abort", run.run_id))
            await asyncio.Event().wait()
    said = await aborting
    assert (said["state"], said["reason"], said["incomplete"]) == ("cancelled", "operator", True)


async def test_the_loops_own_error_passes_through_and_its_text_stays_off_the_bus():
    with pytest.raises(KeyError):
        async with spendbus.meter() as run:
            await pay(run, 0.1)
            raise KeyError("a secret")
    assert (run.outcome.state, run.outcome.cost_usd) == ("failed", 0.1)
    assert "secret" not in run.outcome.error


async def test_resume_hands_on_the_last_state_with_a_fresh_budget():
    async with spendbus.meter(budget_usd=1, labels={"team": "web"}) as first:
        run_state = "halfway \N{CHECK MARK}"
        first.save_state("begun")
        first.save_state(run_state)
        await pay(first, 1)
    async with spendbus.meter(budget_usd=1, resume=first.run_id) as second:
        await pay(second, 0.25)
    assert (second.resumed_state, second.outcome.labels) == (run_state, {"team": "web"})
    assert (second.outcome.cost_usd, second.outcome.notices) == (0.25, [])

    for run_id, error in [(second.run_id, spendbus.SettingsError), ("nonesuch", spendbus.UnknownRun)]:
        with pytest.raises(error, match=run_id):
            async with spendbus.meter(resume=run_id):
                pass


async def test_observing_decides_but_neither_tells_nor_stops():
    async with spendbus.meter(budget_usd=1, observe=True) as run:
        assert [await pay(run, 0.5) for _ in range(4)] == [[]] * 4
    assert (run.outcome.state, run.outcome.cost_usd, run.outcome.notices) == ("completed", 2, ["info", "exhausted"])


async def test_on_notice_hears_the_last_calls_notice_and_its_failure_is_harmless():
    told = []

    async def tell(notice):
        told.append(notice.level)
        raise RuntimeError

    async with spendbus.meter(budget_usd=1, on_notice=tell) as run:
        await pay(run, 0.9)
    assert (told, run.outcome.state) == (["critical"], "completed")


async def test_an_unpriced_model_can_stop_the_run():
    with pytest.raises(spendbus.RunStopped):
        async with spendbus.meter(on_unpriced="stop") as run:
            for model in ("claude-haiku-4-5", "mystery", "never-called"):
                async with run.call() as call:
                    call.record(model=model, usage=TOKENS)
    outcome = run.outcome
    assert (outcome.reason, outcome.unpriced_models, outcome.cost_usd) == ("unpriced_model", ["mystery"], 0.0015)


DOOMED = """
import asyncio, spendbus

async def main():
    async with spendbus.meter(budget_usd=1) as run:
        print(run.run_id, flush=True)
        input()
        async with run.call() as call:
            call.record(model="m", usage={"input_tokens": 1}, cost_usd=0.6)
        run.save_state("halfway")
        print("spent", flush=True)
        input()

asyncio.run(main())
"""


def test_the_next_command_delivers_the_outbox_of_a_killed_runner(cluster):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DOOMED], **pipes) as runner:
        try:
            run_id = runner.stdout.readline().strip()
            print(file=runner.stdin, flush=True)
            assert runner.stdout.readline() == "spent\n"
            # Its event loop is blocked, so all but its start is on the disk alone. A live runner's file is left be.
            assert spendbus_json("show", run_id)["cost_usd"] == 0
        finally:
            runner.kill()
    [outbox] = folder_of(Site.from_environment()).iterdir()
    with outbox.open("ab") as file:
        file.write(b'{"type":"spendbus.run.us')

    [listed] = spendbus_json("runs")

    assert (listed["state"], listed["reason"], listed["incomplete"]) == ("interrupted", "runner_lost", True)
    assert (listed["cost_usd"], listed["saved_state"]) == (0.6, "halfway")
    assert not outbox.exists()


async def test_a_charge_needs_no_usage_and_notices_name_no_tool_that_is_not_there(home):
    async with spendbus.meter(budget_usd=1) as run:
        for _ in range(2):
            async with run.call() as call:
                call.record(model="m", cost_usd=0.5)
    assert run.outcome.cost_usd == 1
    assert "INFO" in call.notices[0] and "task_update" not in call.notices[0]
