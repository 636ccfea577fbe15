import asyncio
import json

import pytest

from spendbus import BusError, health
from spendbus.audit.replay import replay_bus
from spendbus.bus import streams
from spendbus.bus.connection import Write
from spendbus_events import subjects
from tests.integration.plain import CENT, PlainRun, runner_client, settled, snapshot_when
from tests.support.cluster import Cluster
from tests.support.commands import spendbus_json
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

TOTALS = (50, 75, 90, 100, 120)
DECISIONS = sorted(["info", "warning", "critical", "exhausted", "budget_exceeded"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("services") / "cluster") as running:
        yield running


@pytest.fixture
async def bus(shared):
    async with await shared.connect("operator") as connected:
        yield connected


@pytest.fixture
async def run(shared):
    async with runner_client(shared) as client:
        yield await PlainRun(client).listen()


async def all_heard(bus, run):
    await settled(bus)
    await eventually(lambda: len(run.heard) >= len(DECISIONS))
    return sorted(run.heard)


@pytest.mark.parametrize("with_start", [True, False], ids=["a start event", "usage only, on the default $5"])
async def test_a_plain_client_gets_the_four_notices_and_the_abort_each_once(bus, run, with_start):
    if with_start:
        await run.start()
    for index, cents in enumerate((*TOTALS, 130)):
        await run.spend(index + 1 + with_start, cents * (1 if with_start else 5))
        await eventually(lambda index=index: len(run.heard) >= min(index + 1, 5))

    assert await all_heard(bus, run) == DECISIONS
    assert run.heard == ["info", "warning", "critical", "exhausted", "budget_exceeded"]


async def test_late_repeated_unknown_and_undecodable_events_change_nothing(bus, run):
    before = await health.status(bus, "cluster")
    for seq in (6, 4, 4, 2):
        await run.spend(seq, TOTALS[seq - 2])
    await snapshot_when(bus, run.id, lambda snapshot: snapshot.gaps == [(1, 1), (3, 3), (5, 5)])
    await run.send(b"{not json")
    await run.event(3, "usage", {"cost_nano_usd": "plenty"})
    await run.event(7, "from_a_later_release", {"anything": 1})
    await run.start()
    for seq in (5, 3, 6, 2):
        await run.spend(seq, TOTALS[seq - 2])

    assert await all_heard(bus, run) == DECISIONS
    snapshot = await snapshot_when(bus, run.id, lambda snapshot: snapshot.last_seq == 7)
    assert (snapshot.total_nano_usd, snapshot.incomplete) == (120 * CENT, False)
    assert (await health.status(bus, "cluster")).set_aside == before.set_aside + 2
    assert [problem for problem in (await replay_bus(bus)).problems if problem.run_id == run.id] == []


async def test_a_conflict_is_reported_and_lifts_no_limit(bus, run):
    await run.start()
    await run.spend(2, 10)
    await run.spend(2, 120)

    await eventually(lambda: run.heard == ["budget_exceeded"])
    assert [problem.kind for problem in (await replay_bus(bus)).problems if problem.run_id == run.id] == ["conflict"]


async def test_a_runner_that_missed_the_push_can_ask_for_its_decisions(shared, bus, run):
    await run.start()
    await run.spend(2, 120)
    await settled(bus)
    async with await shared.connect("runner") as runner:
        answer = json.loads(await runner.ask(f"spendbus.v1.ask.pending.{run.id}"))
    assert [decision["data"]["reason"] for decision in answer["decisions"]] == ["budget_exceeded"]


async def test_runners_read_no_history_and_write_no_decisions(shared):
    async with await shared.connect("runner") as runner:
        with pytest.raises(BusError, match="wrong role"):
            await streams.state(runner, streams.EVENTS)
        with pytest.raises(BusError, match="wrong role"):
            await runner.append([Write(subjects.decisions("run", kind="command", name="operator"), b"{}")])


async def test_replicas_and_killed_services_keep_totals_exact_and_decisions_single(cluster):
    async def spend(first, last):
        async def one(run):
            for step in range(first, last):
                await run.spend(step + 1, step * 5)

        await asyncio.gather(*map(one, runs))

    cluster.start("ledger-2")
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
        runs = [await PlainRun(client).listen() for _ in range(12)]
        await asyncio.gather(*(run.start() for run in runs))
        await spend(1, 16)
        cluster.kill("ledger", "policy")
        await spend(16, 20)
        cluster.kill("ledger-2")
        await spend(20, 25)

        down = spendbus_json("status", status=1)["services"]
        assert not down["ledger"]["healthy"] and not down["policy"]["healthy"]
        assert down["ledger"]["lag"] >= 12 * 5

        cluster.start("ledger", "policy")
        for run in runs:
            assert await all_heard(bus, run) == DECISIONS
        replayed = await replay_bus(bus)
    assert (replayed.runs, replayed.cost_usd, replayed.problems) == (12, 14.4, [])


async def test_a_silent_run_is_lost_until_its_runner_is_heard_again(tmp_path):
    with Cluster(tmp_path / "cluster", services=["ledger"]) as cluster:
        cluster.start("policy", env={"SPENDBUS_LOST_AFTER_S": "0.3"})
        async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
            run = PlainRun(client)
            await run.start()
            lost = await snapshot_when(bus, run.id, lambda snapshot: snapshot.state == "interrupted")
            assert lost.incomplete

            await run.spend(2, 10)
            await snapshot_when(bus, run.id, lambda snapshot: snapshot.lost_after_seq == 2)

            await run.event(3, "ended", {"state": "completed"})
            back = await snapshot_when(bus, run.id, lambda snapshot: snapshot.state == "completed")
            assert not back.incomplete
            assert (await replay_bus(bus)).problems == []
