import asyncio
import json

import pytest

import spendbus
from spendbus import budgets
from spendbus.audit.export import export
from spendbus.audit.record import stored_decisions
from spendbus.audit.replay import replay_bus, replay_file
from spendbus.bus import streams
from spendbus.bus.connection import Write
from spendbus.bus.lag import catch_up
from spendbus.operate import operator_bus, recent
from spendbus_events import subjects
from tests.integration.loops import pay
from tests.support import commands
from tests.support.commands import spendbus_json

pytestmark = pytest.mark.anyio


async def spend(*amounts, pause_s=0, **labels):
    async with spendbus.meter(budget_usd=1, labels=labels) as run:
        for usd in amounts:
            await pay(run, usd)
            await asyncio.sleep(pause_s)
    return run.run_id


async def test_live_runs_under_budgets_replay_and_export_cleanly(empty_home, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAT_THREAD_MAX_COST_USD", "1.5")
    await spend(0.6, user="0")
    await budgets.set("org", limit_usd=4, window="month")
    await budgets.set("each", limit_usd=1.5, per="user")
    live = asyncio.gather(*(spend(*[0.03] * 25, pause_s=0.02, user=str(n), thread=str(n)) for n in range(3)))
    path = tmp_path / "export.jsonl"
    async with operator_bus() as bus:
        finished = False
        while not finished:
            finished = live.done()
            assert (await replay_bus(bus)).problems == []
            with path.open("wb") as file:
                still = await export(bus, file.write)
            assert not still or replay_file(path).problems == []
    await live
    assert {"org", "each", "thread"} <= {json.loads(line)["subject"] for line in path.read_text().splitlines()}

    path.write_text(commands.spendbus("export", "--label", "user=0").stdout)
    result = spendbus_json("replay", path, "--budget", "0.6")
    assert (result["runs"], result["what_if"]["stopped"], result["what_if"]["saved_usd"]) == (2, 1, 0.06)
    assert "1 stopped (1 had completed)" in commands.spendbus("replay", path, "--budget", "0.6").stdout


async def test_rebuild_mends_snapshots_and_pools_and_repeats_no_notice(cluster, monkeypatch):
    await budgets.set("org", limit_usd=2)
    with monkeypatch.context() as runner:
        runner.setenv("SPENDBUS_NATS_CREDS", str(cluster.creds("runner")))
        corrupt, missing = await spend(0.6), await spend(0.5)
    async with operator_bus() as bus, await cluster.connect("admin") as service:
        await catch_up(bus)
        before = [each.id async for each, _ in stored_decisions(bus)]
        await service.append([Write(subjects.snapshot(run_id), b"{oops") for run_id in (corrupt, "nobody")])
        await catch_up(bus)
        await service.api(f"STREAM.PURGE.{streams.SNAPSHOTS}", {"filter": subjects.snapshot(missing)})
        await service.api(f"STREAM.PURGE.{streams.POOLS}")
        assert [each.cost_usd for each in await recent(bus, 10, lambda _: True)] == [0.6]
        places = {each.run_id or each.budget for each in (await replay_bus(bus)).problems}
        assert places == {corrupt, missing, "nobody", "org"}

        assert spendbus_json("replay", "--rebuild")["rebuilt"] == {"snapshots": 3, "pools": 1}
        assert [each.id async for each, _ in stored_decisions(bus)] == before

        monkeypatch.setenv("SPENDBUS_NATS_CREDS", str(cluster.creds("runner")))
        async with spendbus.meter(budget_usd=1) as run:
            await service.append([Write(subjects.snapshot(run.run_id), b"[]")])
            await pay(run, 0.45)
        assert (await replay_bus(bus)).problems == []
    monkeypatch.setenv("SPENDBUS_NATS_CREDS", str(cluster.creds("operator")))
    status = await budgets.show("org")
    assert (status.spent_usd, status.notices) == (1.55, ["info", "warning"])


async def test_budgets_that_change_under_many_short_runs_give_no_false_problem(empty_home, tmp_path):
    async def work():
        for turn, how in enumerate([{"limit_usd": 3}, {"limit_usd": 9}, {"limit_usd": 5}, {"window": "week"}]):
            await budgets.set("org", observe=True, **how)
            await budgets.set("each", limit_usd=1 + turn / 4, per="user", observe=True)
            await budgets.set("each", value="0", limit_usd=0.5 + turn)
            await asyncio.gather(*(spend(0.03, 0.04, user=str(number % 3)) for number in range(25)))
        await budgets.remove("each")

    await spend(0.2)
    live, path = asyncio.create_task(work()), tmp_path / "export.jsonl"
    async with operator_bus() as bus:
        finished = False
        while not finished:
            finished = live.done()
            assert (await replay_bus(bus)).problems == []
        await live
        with path.open("wb") as file:
            assert await export(bus, file.write)
    assert replay_file(path).problems == []
