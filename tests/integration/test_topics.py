"""The public topics, as docs/topics.md tells a stranger to use them."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import pytest

import spendbus
from spendbus.bus import streams
from spendbus.bus.connection import Write
from spendbus.policy.queries import PAGE_BYTES
from spendbus_events import codec, queries, subjects
from spendbus_events.runs import State, StateText
from tests.integration.plain import PlainRun, runner_client, settled
from tests.support import commands, node
from tests.support.cluster import Cluster

pytestmark = pytest.mark.anyio

PAGE = (Path(__file__).parents[2] / "docs" / "topics.md").read_text()
HOSTILE = "[red]x[/red]\x1b[2J\x9b2J"


@pytest.fixture(scope="module")
def _one_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("topics") / "cluster") as running:
        yield running


@pytest.fixture
def cluster(_one_cluster, monkeypatch):
    for name, value in _one_cluster.environment("operator").items():
        monkeypatch.setenv(name, value)
    return _one_cluster


@pytest.fixture
def keep():
    """Ends the processes that it is given."""
    with ExitStack() as stack:
        yield lambda process: (stack.enter_context(process), stack.callback(process.kill))[0]


async def line_of(process):
    line = await asyncio.wait_for(asyncio.to_thread(process.stdout.readline), 30)
    assert line, process.stderr.read()
    return line.rstrip("\n")


@pytest.mark.parametrize("language", ["python", "js"])
async def test_the_documented_subscribers_follow_a_metered_run(cluster, keep, language):
    [code] = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    async with spendbus.meter(budget_usd=5) as run:
        given = [str(cluster.creds("dashboard")), run.run_id]
        if language == "python":
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            followers = [keep(subprocess.Popen([sys.executable, "-c", code, cluster.url, *given], **pipes))]
        else:
            script = ["--input-type=module", "--eval", code, "follow.mjs"]
            followers = [keep(node.start(*script, url, *given)) for url in (cluster.url, cluster.websocket_url)]
        for follower in followers:
            assert await line_of(follower) == "$0.00 running"
        async with run.call() as call:
            call.record(model="claude-sonnet-4-6", usage={"input_tokens": 0, "output_tokens": 20_000})
    for follower in followers:
        done = commands.finish(follower, 20)
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "$0.30 completed")


async def test_a_dashboard_cannot_publish_change_a_stream_or_read_saved_state(cluster):
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
        await (run := PlainRun(client)).start()
        state = StateText(id="s", source="test", subject=run.id, time=datetime.now(UTC), data=State("the secret"))
        await bus.append([Write(subjects.state(run.id), codec.encode(state))])
        await settled(bus)
        kept = (streams.EVENTS, streams.STATE, streams.DECISIONS, streams.BUDGETS, streams.SNAPSHOTS)

        async def counts():
            return [(await streams.state(bus, stream))["messages"] for stream in kept]

        before = await counts()
        closed = [
            subjects.history(run.id, "control"),
            subjects.BUDGETS,
            subjects.decisions(run.id, kind="command", name="operator"),
            subjects.decisions(run.id, subjects.LIVE, "command", "operator"),
            f"{subjects.ASK}.resume.{run.id}",
            f"$JS.API.STREAM.MSG.GET.{streams.STATE}",
            *(f"$JS.API.STREAM.{verb}.{streams.SNAPSHOTS}" for verb in ("PURGE", "UPDATE", "DELETE")),
        ]
        await run.listen()
        await client.flush()
        for url in (cluster.url, cluster.websocket_url):
            done = commands.finish(node.start("overreach.mjs", url, cluster.creds("dashboard"), run.id, *closed))
            assert done.returncode == 0, done.stderr
            found = json.loads(done.stdout)
            assert found["refused"] == closed
            assert "Permissions Violation" in found["listening"]
            assert run.id in "".join(found["heard"]) and "the secret" not in done.stdout
        assert await counts() == before and not run.heard


async def pages(bus, subject):
    found, after = [], ""
    while after is not None:
        answer = await bus.ask(subject, json.dumps({"after": after}).encode())
        page = json.loads(answer)
        assert not page["error"] and len(answer) < PAGE_BYTES + 1000
        found.append(page["events"])
        after = page["next"]
    return found


async def test_queries_page_through_every_running_run_and_pool(cluster):
    commands.spendbus("budget", "set", "each", "--limit", "9", "--match", "team=paged", "--per", "user")
    padding = {f"k{number}": "x" * 250 for number in range(28)}
    async with runner_client(cluster) as client, await cluster.connect("dashboard") as bus:
        runs = [PlainRun(client) for _ in range(50)]
        for run in runs:
            await run.start(labels={"team": "paged", "user": run.id, **padding})
            await run.spend(2, 60)
        await runs[0].event(3, "ended", {"state": "completed"})
        async with await cluster.connect("operator") as operator:
            await settled(operator)
        running = await pages(bus, queries.RUNNING)
        assert len(running) > 1
        ids = sorted(run.id for run in runs[1:])
        for kind in ("spendbus.run.snapshot.v1", "spendbus.notice.v1"):
            listed = [each["subject"] for page in running for each in page if each["type"] == kind]
            assert [each for each in listed if each in {run.id for run in runs}] == ids
        [[budget, *pools]] = await pages(bus, queries.BUDGETS)
        assert budget["data"]["definition"]["shape"]["per"] == "user"
        assert [pool["data"]["spent_nano_usd"] for pool in pools] == [6 * 10**8] * 50
        cursor = f"each {subjects.of(codec.decode(json.dumps(pools[9]).encode()))}"
        assert (
            json.loads(await bus.ask(queries.BUDGETS, json.dumps({"after": cursor}).encode()))["events"] == pools[10:]
        )
        assert await pages(bus, f"{queries.RUN}.nobody") == [[]]
        assert json.loads(await bus.ask(queries.RUNNING, b"[nonsense"))["error"]


async def test_watch_filters_survives_a_restart_and_ends_on_ctrl_c(cluster, keep):
    commands.spendbus("budget", "set", "watched", "--limit", "9", "--match", "team=watched")
    async with runner_client(cluster) as client:
        run, other = PlainRun(client), PlainRun(client)
        await run.start(labels={"team": "watched", "note": HOSTILE})
        await other.start()
    filters = [("--json", "--label", "team=watched"), ("--json", "--budget", "watched"), ("--run", run.id)]
    watchers = [keep(commands.start("watch", *each, env=cluster.environment("dashboard"))) for each in filters]
    lines = [[await line_of(watcher)] for watcher in watchers]
    cluster.kill("nats")
    cluster.start("nats")
    async with runner_client(cluster) as client:
        run._client = other._client = client
        await other.spend(2, 60)
        await run.spend(2, 60)
    for watcher, seen in zip(watchers, lines, strict=True):
        while "info" not in seen[-1] or run.id not in seen[-1]:
            seen.append(await line_of(watcher))
        watcher.send_signal(signal.SIGINT)
        assert commands.finish(watcher).returncode == 130
        assert len(set(seen)) == len(seen)
        assert not re.search(f"[\x1b\x9b]|{other.id}", "".join(seen))
    by_label, by_budget = ([json.loads(line) for line in seen] for seen in lines[:2])
    assert [each["data"]["total_nano_usd"] for each in by_label] == [0, 6 * 10**8, 6 * 10**8]
    assert by_label[0]["sequence"] < by_label[1]["sequence"]
    assert by_label[0]["data"]["start"]["labels"]["note"] == HOSTILE
    assert {each["subject"] for each in by_budget} == {"watched", run.id}
    assert r"[red]x[/red]\x1b[2J" in lines[2][0]


def test_the_embedded_bus_listens_for_websockets(home):
    commands.spendbus("runs")
    url = commands.spendbus_json("status")["websocket_url"]
    assert url.startswith("ws://127.0.0.1:")
    done = commands.finish(node.start("overreach.mjs", url, home / "bus" / "dashboard.nk", "nobody"))
    assert done.returncode == 0, done.stderr
