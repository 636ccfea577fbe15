"""Every way in which a run can be cut short, on every runtime."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from spendbus.bus import embedded
from spendbus.simulator.agents import Team
from spendbus.simulator.calls import Reply
from tests.support import commands
from tests.support.commands import spendbus_json
from tests.support.waiting import until


class Paused(Team):
    """The agent's fourth call waits for the test."""

    def __init__(self, *arguments, **more):
        super().__init__(*arguments, **more)
        self.reached, self.go_on = threading.Event(), threading.Event()

    def __call__(self, request):
        if request.agent == "root" and request.turn == 3:
            self.reached.set()
            self.go_on.wait(60)
        return super().__call__(request)


def hanging_on_the_fourth_call(request):
    return Reply("Thinking", delay_s=60) if request.turn == 3 else Team()(request)


def running_id(label):
    return until(lambda: [run["run_id"] for run in spendbus_json("runs") if run["labels"].get("test") == label])[0]


@pytest.mark.parametrize("victims", [["nats"], ["ledger", "policy"]])
def test_the_limit_holds_with_the_bus_or_the_services_killed(world, cluster, victims):
    provider = world.script(team := Paused())
    runner = world.start("--budget", 1, env=cluster.environment("runner"))
    assert team.reached.wait(60)
    cluster.kill(*victims)
    team.go_on.set()
    until(lambda: len(provider.calls) > 4 and not world.processes())
    assert 1.15 <= provider.bill_usd < 1.18
    assert "COST BUDGET EXHAUSTED" in provider.calls[-1].request.text
    cluster.start(*victims)
    assert world.finish(runner)["status"] == 3
    replayed = spendbus_json("replay")
    assert (replayed["cost_usd"], replayed["problems"]) == (provider.bill_usd, [])


def test_a_run_restarts_a_killed_embedded_bus(world, empty_home):
    provider = world.script(team := Paused())
    runner = world.start("--budget", 1)
    assert team.reached.wait(60)
    host = psutil.Process(embedded.find(empty_home).pid)
    for process in [*host.children(), host]:
        with suppress(psutil.NoSuchProcess):  # It has followed one that was killed before it.
            process.kill()
    team.go_on.set()
    assert world.finish(runner)["status"] == 3
    replayed = spendbus_json("replay")
    assert (replayed["cost_usd"], replayed["problems"]) == (provider.bill_usd, [])


def test_spending_stops_within_a_second_of_sigkill(world, tmp_path):
    provider = world.script(Team(3, background=True, delay_s=0.05))
    runner = world.start("--budget", 1000, "--label", f"test={tmp_path.name}")
    until(lambda: len(provider.calls) > 12)
    runner.kill()
    killed_at_s = time.monotonic()
    until(lambda: not world.processes())
    runner.communicate()
    assert provider.calls[-1].at_s < killed_at_s + 1
    outcome = spendbus_json("show", running_id(tmp_path.name))
    assert (outcome["state"], outcome["reason"], outcome["incomplete"]) == ("interrupted", "runner_lost", True)
    assert provider.bill_usd - 8 * 0.03 <= outcome["cost_usd"] <= provider.bill_usd


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_cleanly(world, number):
    provider = world.script(hanging_on_the_fourth_call)
    runner = world.start(start_new_session=True)
    until(lambda: len(provider.calls) == 4)
    os.killpg(runner.pid, number)  # As a terminal sends it: to the whole group.
    outcome = world.finish(runner)
    assert (outcome["status"], outcome["state"], outcome["incomplete"]) == (130, "interrupted", True)
    assert len(provider.calls) == 4
    assert 0.09 <= spendbus_json("show", outcome["run_id"])["cost_usd"] == outcome["cost_usd"] < 0.12


def test_an_operator_aborts_the_whole_tree(world, tmp_path):
    provider = world.script(Team(3, background=True, delay_s=0.1))
    runner = world.start("--budget", 1000, "--label", f"test={tmp_path.name}")
    until(lambda: len(provider.calls) > 8)
    aborted = spendbus_json("abort", running_id(tmp_path.name))
    calls_at_the_end = len(provider.calls)
    outcome = world.finish(runner)
    assert (outcome["status"], outcome["state"], outcome["reason"]) == (1, "cancelled", "operator")
    assert (aborted["state"], len(provider.calls)) == ("cancelled", calls_at_the_end)
    assert provider.bill_usd - 4 * 0.03 - 1e-6 <= outcome["cost_usd"] <= provider.bill_usd


def test_the_timeout_cuts_a_call_in_flight(world):
    provider = world.script(lambda _: Reply("Thinking", delay_s=60))
    outcome = world.run(env={"AGENT_TIMEOUT_MS": "2000"})
    assert (outcome["status"], outcome["state"], outcome["incomplete"]) == (124, "timed_out", True)
    assert len(provider.calls) == 1


def test_a_runtime_that_dies_leaves_the_cost_so_far(world):
    provider = world.script(hanging_on_the_fourth_call)
    runner = world.start()
    until(lambda: len(provider.calls) == 4)
    for process in world.processes():
        process.kill()
    outcome = world.finish(runner)
    assert (outcome["status"], outcome["reason"], outcome["cost_usd"]) == (1, "runtime_error", 0.09)
    assert outcome["incomplete"] and "ended by itself" in outcome["error"]


def test_a_failed_sign_in_is_one_clear_line(world):
    provider = world.script(lambda _: Reply(status=401))
    outcome = world.run()
    assert (outcome["status"], outcome["reason"], outcome["incomplete"]) == (1, "sign_in_failed", False)
    assert len(outcome["stderr"].splitlines()) == 1 and "refused the sign-in" in outcome["stderr"]
    assert provider.bill_usd == outcome["cost_usd"] == 0


@pytest.mark.slow
def test_ten_runs_on_an_empty_home_share_one_bus(claude, empty_home):
    provider = claude.script(lambda request: Reply("Done."))
    runners = [claude.start() for _ in range(10)]
    assert [claude.finish(runner)["status"] for runner in runners] == [0] * 10
    ours = [
        each for each in psutil.process_iter(["cmdline"]) if str(empty_home) in " ".join(each.info["cmdline"] or [])
    ]
    assert sum("nats-server" in each.info["cmdline"][0] for each in ours) == 1
    ours += [child for each in ours for child in each.children()]
    replayed = spendbus_json("replay")
    assert (replayed["runs"], replayed["cost_usd"]) == (10, provider.bill_usd)
    assert commands.spendbus("stop").returncode == 0
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in ours), timeout_s=2)


def test_a_providers_words_reach_the_caller_and_not_the_bus(world):
    world.script(lambda _: Reply(status=400))
    outcome = world.run()
    stored = commands.spendbus_json("show", outcome["run_id"])["error"]
    assert outcome["state"] == "failed" and outcome["error"].startswith(f"{stored}: ")
    assert "imulated" in outcome["error"] and "imulated" not in stored
