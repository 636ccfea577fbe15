"""What a runner's credentials cannot do to the test's own server, and what its bad events cannot do to others."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import nats
import pytest

import spendbus
from spendbus.bus import streams
from spendbus_events import subjects
from tests.integration.loops import pay
from tests.integration.plain import PlainRun, runner_client, settled
from tests.support.commands import spendbus_json

pytestmark = pytest.mark.anyio


async def holdings(bus):
    return {name: (state := await streams.state(bus, name))["last_seq"] + state["messages"] for name in streams.ALL}


async def test_a_runner_cannot_forge_change_read_or_delete(cluster):
    await spendbus.budgets.set("all", limit_usd=10)
    async with spendbus.meter(budget_usd=1) as run:
        await pay(run, 0.6)
        run.save_state("private")
    victim = run.run_id
    targets = [
        subjects.snapshot(victim),
        subjects.decisions(victim, kind="notice", name="critical"),
        subjects.decisions(victim, kind="command", name="operator"),
        subjects.decisions(victim, subjects.LIVE, "command", "operator"),
        f"{subjects.LIVE}.snapshot.run.{victim}",
        subjects.history(victim, "control"),
        subjects.BUDGETS,
        f"{subjects.POOLS}.all.1-0.all",
        *(f"$JS.API.STREAM.{verb}.{name}" for verb in ("DELETE", "PURGE", "MSG.GET") for name in streams.ALL),
        f"$JS.API.CONSUMER.CREATE.{streams.EVENTS}",
    ]
    denied, seen, overheard = [], [], []

    async def on_error(error):
        denied.append(str(error))

    async def overhear(message):
        overheard.append(message)

    async with await cluster.connect("operator") as bus:
        await settled(bus)
        before = await holdings(bus)
        await bus.subscribe(f"{subjects.LIVE}.>", overhear)
        await bus.client.flush()
        async with await nats.connect(
            cluster.url, nkeys_seed=str(cluster.creds("runner")), error_cb=on_error
        ) as client:

            async def keep(message):
                seen.append(message)

            for subject in ("_INBOX.mine", f"{subjects.EVENTS}.>", f"{subjects.STATE}.>", f"{subjects.SNAPSHOTS}.>"):
                await client.subscribe(subject, cb=keep)
            for target in targets:
                await client.publish(target, b'{"seq": 1}', "_INBOX.mine")
                # An answer to something that it may ask, aimed at the target.
                await client.publish(f"{subjects.ASK}.pending.{victim}", b"", target)
                await client.publish(subjects.state(victim), b"", target, {"Nats-Expected-Last-Sequence": "999"})
            rollup = await client.request(subjects.history(victim, "run"), b"{}", headers={"Nats-Rollup": "all"})
            await client.request(f"{subjects.ASK}.pending.{victim}", timeout=10)
        await settled(bus)
        assert "error" in json.loads(rollup.data)
        assert sum("permissions violation" in each for each in denied) == len(targets) + 3
        assert (await holdings(bus), seen, overheard) == (before, [], [])
    assert spendbus_json("replay")["problems"] == []


async def test_bad_events_are_set_aside_and_good_runs_go_on(cluster):
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
        good, bad = await PlainRun(client).listen(), PlainRun(client)
        await good.start()
        await bad.start()
        await bad.send(b"\xff not JSON")
        await bad.send(b'{"data": ' + b"[" * 50_000 + b"]" * 50_000 + b"}")
        await bad.spend(2, -5)
        await bad.event(3, "usage", {"model_key": "m" * 5000, "cost_nano_usd": 1})
        await bad.event(4, "usage", {"model_key": "m", "cost_nano_usd": 10**30})
        bad.at = datetime.now(UTC) + timedelta(days=400)
        await bad.spend(5, 1)
        bad.at = good.at
        await bad.event(6, "usage", {"model_key": "m", "cost_nano_usd": 1, "padding": " " * 200_000})
        assert b"exceeds maximum" in (await client.request(subjects.history(bad.id, "run"), b" " * 2_000_000)).data
        await good.spend(2, 120)
        await settled(bus)
        await client.flush()
    assert good.heard == ["budget_exceeded"]
    assert spendbus_json("status")["set_aside"] == 7
    replayed = spendbus_json("replay")
    assert (replayed["cost_usd"], replayed["set_aside"], replayed["problems"]) == (1.2, 7, [])


async def test_a_full_store_refuses_new_events_and_drops_none(cluster, monkeypatch):
    monkeypatch.setenv("SPENDBUS_FLUSH_S", "0.3")
    async with await cluster.connect("operator") as bus:
        async with spendbus.meter() as earlier:
            await pay(earlier, 0.25)
        config = (await bus.api(f"STREAM.INFO.{streams.EVENTS}"))["config"]
        with suppress(spendbus.BudgetExceeded):
            async with spendbus.meter(budget_usd=1) as run, asyncio.timeout(20):
                full = await streams.state(bus, streams.EVENTS)
                await bus.api(f"STREAM.UPDATE.{streams.EVENTS}", config | {"max_bytes": full["bytes"] + 1})
                while True:
                    await pay(run, 0.3)
        assert (run.outcome.cost_usd, await streams.state(bus, streams.EVENTS)) == (1.2, full)
        with pytest.raises(spendbus.BusError, match="maximum bytes"):
            async with spendbus.meter():
                pass
        await bus.api(f"STREAM.UPDATE.{streams.EVENTS}", config)
    replayed = spendbus_json("replay")
    assert (replayed["cost_usd"], replayed["problems"]) == (1.45, [])


async def test_a_run_with_the_dashboards_key_fails_at_once(cluster, monkeypatch):
    monkeypatch.setenv("SPENDBUS_NATS_CREDS", str(cluster.creds("dashboard")))
    with pytest.raises(spendbus.BusError, match=r"^these credentials have the wrong role"):
        async with spendbus.meter():
            pytest.fail("the run started")
