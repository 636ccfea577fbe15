"""Shared budgets on a real bus. Where money is judged, it is by the simulator's bill."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

import spendbus
from spendbus import budgets
from spendbus.bus import pull, streams
from spendbus.bus.connection import Write
from spendbus.bus.server import free_port
from spendbus.operate import operator_bus
from spendbus.policy import pool_store
from spendbus.policy.budget_log import BudgetLog
from spendbus.runner import lease
from spendbus.simulator.calls import Reply
from spendbus.simulator.provider import Provider
from spendbus_events import subjects
from tests.integration.loops import TOKENS, pay
from tests.integration.plain import PlainRun, runner_client, settled
from tests.support import commands
from tests.support.billed import call_once, work
from tests.support.cluster import Cluster
from tests.support.commands import spendbus_json
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

LEVELS = ["info", "warning", "critical", "exhausted"]
SHORT_LEASES = {"SPENDBUS_LEASE_S": "1"}


@pytest.fixture(scope="module")
def _one_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("budgets") / "cluster", services=["ledger"]) as running:
        running.start("policy", env=SHORT_LEASES)
        yield running


@pytest.fixture
def cluster(_one_cluster, monkeypatch):
    """One for the whole file, so each budget matches a team of its test's own."""
    for name, value in _one_cluster.environment("operator").items():
        monkeypatch.setenv(name, value)
    yield _one_cluster
    _one_cluster.kill(*_one_cluster.processes.keys() - {"nats", "ledger", "policy"})
    if "policy" not in _one_cluster.processes:
        _one_cluster.start("policy", env=SHORT_LEASES)


@pytest.fixture
def team(cluster, monkeypatch):
    """A label that every run of the test has, and a name for its budget."""
    name = f"team-{secrets.token_hex(4)}"
    monkeypatch.setenv("SPENDBUS_LABELS", f"team={name}")
    return name


@pytest.fixture
def provider():
    with Provider(lambda _: Reply(delay_s=0.005)) as running:
        yield running


@pytest.fixture
def runners(cluster):
    """Starts processes of several runs each, and lets them all go at once."""
    processes = []

    def start(url, *counts):
        started = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.support.billed", url, str(count)],
                cwd=Path(__file__).parents[2],
                env=os.environ | cluster.environment("runner"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for count in counts
        ]
        processes.extend(started)
        for process in started:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        for process in started:
            print(file=process.stdin, flush=True)
        return started

    yield start
    for process in processes:
        with process:
            process.kill()


async def budget(team, limit_usd=1, **more):
    return await budgets.set(team, limit_usd=limit_usd, match={"team": team}, **more)


async def standing(name, spent_usd, value=None):
    """The budget's status, once it has counted this much."""

    async def counted():
        status = await budgets.show(name, value=value)
        return status if status.spent_usd == pytest.approx(spent_usd) else None

    return await eventually(counted, 10)


async def spend(usd, **options):
    async with spendbus.meter(**options) as run:
        await pay(run, usd)
    return run.outcome


async def refusal(**options):
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        async with spendbus.meter(**options):
            pytest.fail("the run was admitted")
    assert stop.value.outcome.cost_usd == 0
    return stop.value.outcome.error


async def recalled(run):
    """A change takes a moment to reach a run that holds a lease."""
    async with operator_bus() as bus:
        revision = (await streams.state(bus, streams.BUDGETS))["last_seq"]
    await eventually(lambda: run._meter._lease._grant.budgets_revision >= revision, 1)


@asynccontextmanager
async def cable(cluster, port):
    """Another URL for the cluster, and a function that cuts it."""
    writers = []

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def join(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", cluster.port)
        writers.extend((near_writer, far_writer))
        await asyncio.gather(copy(near_reader, far_writer), copy(far_reader, near_writer))

    def cut():
        server.close()
        for writer in writers:
            writer.transport.abort()

    server = await asyncio.start_server(join, "127.0.0.1", port)
    try:
        yield f"nats://127.0.0.1:{port}", cut
    finally:
        cut()


@pytest.mark.parametrize("replicas", [1, 2])
async def test_fifty_cold_runs_in_several_processes_stop_within_one_call(cluster, team, provider, runners, replicas):
    if replicas == 2:
        cluster.start("policy-2", env=SHORT_LEASES)
    await budget(team)
    processes = runners(provider.url, 17, 17, 16)
    reasons = [reason for process in processes for reason in json.loads(commands.finish(process).stdout)]
    assert 1.15 <= provider.bill_usd < 1.18
    assert reasons == ["budget_exceeded"] * 50
    assert (await standing(team, provider.bill_usd)).notices == LEVELS


@pytest.mark.parametrize("calls_before", [0, 1])
async def test_an_idle_run_keeps_nothing_from_the_others(team, provider, calls_before):
    await budget(team, 3)
    async with spendbus.meter() as idle:
        for _ in range(calls_before):
            await call_once(idle, provider.url, max_cost_usd=0.03)
        await asyncio.gather(*(work(provider.url) for _ in range(3)))
        assert 3.45 <= provider.bill_usd < 3.48
    assert idle.outcome.state == "completed"


async def test_a_runner_killed_with_a_lease_hides_only_its_call(team, provider, runners):
    await budget(team)
    with Provider(lambda _: Reply(delay_s=60)) as stuck:
        [doomed] = runners(stuck.url, 1)
        await eventually(lambda: stuck.calls)
        doomed.kill()
    await asyncio.gather(*(work(provider.url) for _ in range(3)))
    assert 1.15 <= provider.bill_usd < 1.18
    assert stuck.bill_usd == 0.03


async def test_the_bound_holds_when_the_policy_is_killed(cluster, team, provider):
    await budget(team)
    working = asyncio.gather(*(work(provider.url) for _ in range(10)))
    await eventually(lambda: len(provider.calls) >= 15)
    cluster.kill("policy")
    assert not working.done()
    await asyncio.to_thread(cluster.start, "policy", env=SHORT_LEASES)
    assert {outcome.reason for outcome in await working} == {"budget_exceeded"}
    assert 1.15 <= provider.bill_usd < 1.18
    assert (await standing(team, provider.bill_usd)).notices == LEVELS


async def test_runners_that_are_cut_off_hide_only_their_calls_in_flight(cluster, team, provider, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "GIVE_UP_S", 0.5)
    monkeypatch.setenv("SPENDBUS_FLUSH_S", "0.2")
    await budget(team)
    async with cable(cluster, port := free_port()) as (url, cut):
        with monkeypatch.context() as far, Provider(lambda _: Reply(delay_s=0.05)) as other:
            far.setenv("SPENDBUS_NATS_URL", url)
            far.setenv("SPENDBUS_HOME", str(tmp_path))
            lost = asyncio.gather(*(work(other.url) for _ in range(2)))
            await eventually(lambda: len(other.calls) >= 6)
            cut()
            calls_at_cut = len(other.calls)
            far.undo()
            await asyncio.gather(*(work(provider.url) for _ in range(3)))
            assert {(outcome.state, outcome.reason) for outcome in await lost} == {("failed", "bus_unavailable")}
    assert len(other.calls) <= calls_at_cut + 2
    assert 1.15 <= provider.bill_usd + other.bill_usd < 1.18 + 2 * 0.03
    async with cable(cluster, port):  # The next command on that host delivers what they hid.
        monkeypatch.setenv("SPENDBUS_NATS_URL", url)
        monkeypatch.setenv("SPENDBUS_HOME", str(tmp_path))
        await standing(team, provider.bill_usd + other.bill_usd)


async def test_no_run_starts_while_the_policy_is_down(cluster, team, monkeypatch):
    monkeypatch.setattr(lease, "ADMISSION_S", 0.1)
    cluster.kill("policy")
    with pytest.raises(spendbus.BusError, match="the policy service does not answer"):
        await spend(0.03)


async def test_last_windows_spend_never_blocks_this_one(cluster, team, provider):
    now = datetime.now(UTC)
    noon_zone = f"Etc/GMT{now.hour - 12:+d}"
    midnight = now.astimezone(ZoneInfo(noon_zone)).replace(hour=0, minute=0, second=0, microsecond=0)
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
        early, late, across = (PlainRun(client, midnight - timedelta(seconds=1)) for _ in range(3))
        for run in (early, late, across):
            await run.start(10_000, labels={"team": team})
        await early.spend(2, 500)
        await early.event(3, "ended", {"state": "completed"})
        status = await budget(team, window="day", tz=noon_zone)
        assert (status.spent_usd, status.started_at, status.resets_at) == (0, midnight, midnight + timedelta(1))
        await late.spend(2, 500)
        across.at = midnight
        await across.spend(3, 530)
        across.at = midnight - timedelta(seconds=1)
        await across.spend(2, 500)
        await settled(bus)
    await standing(team, 0.30)
    await work(provider.url)
    assert 1.15 <= 0.30 + provider.bill_usd < 1.18


async def test_each_value_has_a_copy_and_unlabelled_runs_share_one(team):
    await budget(team, 0.2, per="user")
    await budgets.set(team, value="ann.*> ü", limit_usd=0.4)

    async def bill(*labels):
        with Provider(lambda _: Reply()) as provider:
            await asyncio.gather(*(work(provider.url, labels=each) for each in labels))
        return provider.bill_usd

    bills = await asyncio.gather(bill({"user": "ann.*> ü"}), bill({"user": "bob"}), bill({}, {"other": "x"}))
    assert bills == [0.48, 0.24, 0.24]
    copies = (await standing(team, 0.96)).copies
    assert {copy.value: copy.limit_usd for copy in copies} == {"ann.*> ü": 0.4, "bob": 0.2, None: 0.2}
    assert "for 'bob'" in await refusal(labels={"user": "bob"})
    await spend(0.03, labels={"user": "cy"})
    await budgets.remove(team, value="ann.*> ü")
    assert (await budgets.show(team, value="ann.*> ü")).limit_usd == 0.2


async def test_budgets_nest(team, provider):
    await budget(team)
    await budgets.set(f"{team}-web", limit_usd=0.4, match={"team": team, "part": "web"})
    outcomes = await asyncio.gather(*(work(provider.url, labels={"part": "web"}) for _ in range(3)))
    assert provider.bill_usd == 0.48 and all(f"{team}-web" in outcome.error for outcome in outcomes)
    await budgets.set(f"{team}-each", limit_usd=0.9, match={"team": team}, per="user")
    await asyncio.gather(*(work(provider.url, labels={"user": user}) for user in "aabbcc"))
    assert 1.15 <= provider.bill_usd < 1.18


async def test_a_pause_holds_running_agents_and_refuses_new_ones(team, provider):
    await budget(team, 100)
    async with spendbus.meter() as run:
        await call_once(run, provider.url)
        assert (await budgets.pause(team)).paused
        await recalled(run)
        waiting = asyncio.ensure_future(call_once(run, provider.url))
        assert f"{team!r} is paused" in await refusal()
        assert not waiting.done() and len(provider.calls) == 1
        await budgets.resume(team)
        await asyncio.wait_for(waiting, 1)


async def test_an_observing_budget_never_tells_or_stops(team, provider):
    await budget(team, 0.1, observe=True)
    for _ in range(2):
        assert (await work(provider.url, 5)).state == "completed"
    assert not any("COST BUDGET" in call.request.text for call in provider.calls)
    await standing(team, provider.bill_usd)
    await budgets.set(team, observe=False)
    assert team in await refusal()


async def test_a_run_that_only_observes_is_still_held_by_a_shared_budget(team, provider):
    await budget(team, 0.2)
    await work(provider.url, 20, observe=True)
    assert provider.bill_usd == 0.24


@pytest.mark.parametrize(("on_unpriced", "calls_made"), [("stop", 1), ("continue", 3)])
async def test_unpriced_usage(team, on_unpriced, calls_made):
    await budget(team, 100, on_unpriced=on_unpriced)
    calls = 0
    with suppress(spendbus.RunStopped):
        async with spendbus.meter() as run:
            for _ in range(3):
                async with run.call() as call:
                    calls += 1
                    call.record(model="mystery-1", usage=TOKENS)
    assert (calls, run.outcome.reason == "unpriced_model") == (calls_made, on_unpriced == "stop")

    async def marked():
        return (await budgets.show(team)).notices == ["inactive"]

    await eventually(marked)


async def test_no_grace_makes_the_limit_the_hard_stop(team, provider):
    await budget(team, 0.5, grace_percent=0)
    await asyncio.gather(*(work(provider.url) for _ in range(5)))
    assert provider.bill_usd == 0.51


async def test_subagents_stop_at_the_limit_and_leave_the_grace_to_the_root(team, provider):
    await budget(team)
    async with spendbus.meter() as run:

        async def subagent(name):
            with pytest.raises(spendbus.BudgetExceeded):
                while True:
                    await call_once(run, provider.url, subagent=name)

        await asyncio.gather(*map(subagent, "abcde"))
        assert provider.bill_usd == 1.02
        assert await pay(run, 0.03) == ["critical", "exhausted"]


async def test_a_new_budget_counts_finished_and_live_runs_once(cluster, team):
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:

        async def finished(label=team, **more):
            run = PlainRun(client)
            await run.start(labels={"team": label}, **more)
            await run.spend(2, 1)
            await run.event(3, "ended", {"state": "completed"})
            return run.id

        run_ids = await asyncio.gather(*(finished() for _ in range(70)))
        await asyncio.gather(finished("another"), finished(origin="imported"))
        async with spendbus.meter() as live:
            await pay(live, 0.25)
            await budget(team, 10)
            await standing(team, 0.95)
            await pay(live, 0.05)
        run_ids += [live.run_id, *await asyncio.gather(*(finished() for _ in range(70)))]
        await standing(team, 1.70)
        await spend(0.10)
        await settled(bus)
        assert (await streams.state(bus, streams.RECEIPTS))["messages"] > 64
        names = [subjects.snapshot(run_id) for run_id in run_ids]
        stored = await bus.last(streams.SNAPSHOTS, names)
        await bus.append([Write(name, each.data) for name, each in zip(names, stored, strict=True)])
        await settled(bus)
    assert (await budgets.show(team)).spent_usd == 1.80
    assert (await budgets.set(team, per="user")).spent_usd == 1.80


async def test_events_that_come_again_do_not_count_a_run_twice(cluster, team):
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
        run = PlainRun(client)
        for _ in range(2):
            await run.start(labels={"team": team})
            await run.spend(2, 10)
            await run.event(3, "ended", {"state": "completed"})
            await settled(bus)
            assert (await budget(team)).spent_usd == 0.1


async def test_a_budget_that_is_no_longer_only_observed_hands_out_its_notices(team):
    await budget(team, observe=True)
    async with spendbus.meter() as run:
        await pay(run, 0.95)
        await standing(team, 0.95)
        await budgets.set(team, observe=False)
        await recalled(run)
        assert await pay(run, 0.01) == ["critical"]


async def test_a_host_whose_clock_is_wrong_starts_no_run(team, monkeypatch):
    monkeypatch.setattr(lease, "time", SimpleNamespace(monotonic=time.monotonic, time=lambda: time.time() - 86_400))
    with pytest.raises(spendbus.RunStopped) as stop:
        await spend(0.01)
    assert (stop.value.outcome.reason, stop.value.outcome.cost_usd) == ("wrong_clock", 0)


async def test_a_resumed_run_stays_under_its_threads_cap(team, monkeypatch):
    monkeypatch.setenv("CHAT_THREAD_MAX_COST_USD", "0.1")
    async with spendbus.meter(thread=team) as run:
        run.save_state("Kept")
        await pay(run, 0.1)
    await standing("thread", 0.1, team)
    monkeypatch.delenv("CHAT_THREAD_MAX_COST_USD")
    assert "'thread'" in await refusal(resume=run.run_id)


async def test_a_new_budget_stops_a_run_that_had_none(team, provider):
    async with spendbus.meter() as run:
        await call_once(run, provider.url)
        await budget(team, 0.2)
        await recalled(run)
        with pytest.raises(spendbus.BudgetExceeded, match="budget"):
            while True:
                await call_once(run, provider.url)
    assert provider.bill_usd == 0.24


async def test_a_threads_runs_share_its_cap(team, provider, monkeypatch):
    await work(provider.url, 2, thread=team)
    monkeypatch.setenv("CHAT_THREAD_MAX_COST_USD", "0.4")
    await asyncio.gather(*(work(provider.url, thread=team) for _ in range(3)))
    assert provider.bill_usd == 0.48
    assert f"'thread' for {team!r}" in await refusal(thread=team)
    assert (await standing("thread", 0.48, team)).limit_usd == 0.4
    await spend(0.03, thread=f"{team}-2")
    monkeypatch.setenv("CHAT_THREAD_MAX_COST_USD", "1")
    assert (await spend(0.03, thread=team)).state == "completed"


async def test_a_refusal_has_status_3_the_name_and_the_reset(team):
    status = await budget(team, window="month")
    await spend(1)
    await standing(team, 1)
    done = commands.spendbus("run", "Anything")
    assert (done.returncode, done.stdout) == (3, "")
    assert team in done.stderr and f"{status.resets_at:%Y-%m-%d %H:%M} UTC" in done.stderr


async def test_every_running_agent_hears_the_notices_from_critical_on_once(cluster, team):
    await budget(team, 10)
    async with AsyncExitStack() as stack:
        spender, *others = [await stack.enter_async_context(spendbus.meter(budget_usd=100)) for _ in range(3)]
        for usd, total_usd, due in [(5, 5, []), (2.5, 7.5, []), (1.5, 9, ["critical"]), (1, 10, ["exhausted"])]:
            await pay(spender, usd, max_cost_usd=usd)
            await standing(team, total_usd)
            for run in (*others, spender):
                assert (await pay(run, 0), await pay(run, 0)) == (due, [])
    async with await cluster.connect("operator") as bus:
        subject = f"{subjects.DECISIONS}.notice.budget.{team}.*"
        stored = [each.data async for batch in pull.read(bus, streams.DECISIONS, subject) for each in batch]
    assert [json.loads(data)["data"]["level"] for data in stored] == LEVELS


async def test_a_lowered_limit_stops_running_agents_within_a_second(team, provider):
    await budget(team, 10_000)
    working = asyncio.gather(*(work(provider.url, budget_usd=1_000) for _ in range(3)))
    await eventually(lambda: len(provider.calls) > 10)
    changed_s = time.monotonic()
    await budgets.set(team, limit_usd=0.1)
    assert {outcome.reason for outcome in await working} == {"budget_exceeded"}
    assert provider.calls[-1].at_s - changed_s < 1


async def test_a_raised_limit_arms_the_levels_above_the_spend_again(team):
    await budget(team)
    async with spendbus.meter(budget_usd=100) as run:
        await pay(run, 0.9)
        assert await pay(run, 0.1) == ["critical"]
        assert await pay(run, 0) == ["exhausted"]
        await budgets.set(team, limit_usd=1.6)
        await spend(0)
        assert await pay(run, 0.2) == []
        assert await pay(run, 0.25) == []
        assert await pay(run, 0) == ["critical"]
    assert (await standing(team, 1.45)).notices == ["critical", "exhausted", "warning", "critical"]


async def test_removing_a_budget_frees_its_waiters(team, provider):
    await budget(team)
    async with spendbus.meter() as run:
        await budgets.pause(team)
        await recalled(run)
        waiting = asyncio.ensure_future(call_once(run, provider.url))
        await budgets.remove(team)
        await asyncio.wait_for(waiting, 1)


def test_the_commands(team):
    flags = ("--match", f"team={team}", "--per", "user", "--window", "week", "--tz", "Asia/Kolkata", "--grace", 5)
    made = spendbus_json("budget", "set", team, "--limit", 20, *flags)
    assert (made["name"], made["limit_usd"], made["spent_usd"], made["notices"]) == (team, 20, 0, [])
    assert f"{datetime.fromisoformat(made['resets_at']).astimezone(ZoneInfo('Asia/Kolkata')):%a %H:%M}" == "Mon 00:00"
    assert spendbus_json("budget", "set", team, "--limit", 30) == made | {"limit_usd": 30}
    assert spendbus_json("budget", "set", team, "--for", "ann", "--limit", 50)["limit_usd"] == 50
    assert spendbus_json("budget", "pause", team)["paused"]
    [row] = [line for line in commands.spendbus("budget", "list").stdout.splitlines() if team in line]
    assert "paused" in row and "per user" in row
    assert not spendbus_json("budget", "resume", team)["paused"]
    assert "ann" in commands.spendbus("budget", "show", team).stdout
    assert commands.spendbus("budget", "remove", team).returncode == 0
    assert team not in [each["name"] for each in spendbus_json("budget", "list")]


def test_mistakes_are_named(cluster):
    mistakes = {
        ("set", "new"): "needs a limit",
        ("set", "a.b", "--limit", "1"): "'a.b'",
        ("set", "new", "--limit", "nan"): "nan",
        ("set", "new", "--limit", "1", "--tz", "Mars/Base"): "Mars/Base",
        ("set", "new", "--limit", "1", "--match", "team"): "--match",
        ("set", "new", "--limit", "1", "--grace=-1"): "-1",
        ("show", "new"): "no budget 'new'",
        ("remove", "new"): "no budget 'new'",
    }
    started = {commands.start("budget", *arguments): text for arguments, text in mistakes.items()}
    for process, text in started.items():
        done = commands.finish(process)
        assert (done.returncode, done.stdout) == (2, "") and text in done.stderr, done


async def test_mistakes_from_python_are_named(team):
    await budget(team, observe=True)
    mistakes = [
        (budgets.set("thread", limit_usd=1), "not 'thread'"),
        (budgets.set(team, limit_usd=0), "the limit"),
        (budgets.set(team, window="year"), "'year'"),
        (budgets.set(team, value="ann", limit_usd=1), "--per"),
        (budgets.set(team, value="ann", window="day"), "nothing else"),
        (budgets.pause(team), "only observes"),
        (budgets.show("thread", value=team), "CHAT_THREAD_MAX_COST_USD"),
    ]
    for attempt, text in mistakes:
        with pytest.raises(spendbus.SettingsError, match=text):
            await attempt


async def test_a_backlog_of_ended_runs_is_counted_and_filed_in_steps(cluster, team):
    await budget(team, 100)
    cluster.kill("policy")
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:

        async def finished():
            await (run := PlainRun(client)).start(labels={"team": team})
            await run.spend(2, 1)
            await run.event(3, "ended", {"state": "completed"})

        await asyncio.gather(*(finished() for _ in range(600)))
        await asyncio.to_thread(cluster.start, "policy", env=SHORT_LEASES)
        await standing(team, 6)
        scope = (await BudgetLog(bus).refresh()).budgets[team].terms(None, 0).scope
        [pool] = await pool_store.read(bus, [scope])
    assert len(pool.shares) <= 256 + 64
