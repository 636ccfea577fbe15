"""The HTTP API, and who may use it."""

import asyncio
import json
import os
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import psutil
import pytest

import spendbus
from spendbus import budgets
from spendbus.bus import embedded
from spendbus.ledger.fold import fold
from spendbus.policy.catalogue import Catalogue
from spendbus.web import burn
from spendbus.web.view import View
from spendbus_events import runs
from spendbus_events.budgets import BudgetSet, Definition, Shape
from spendbus_events.limits import Limits
from spendbus_events.usage import Usage
from tests.support import commands
from tests.support.dashboard import ABORT, TOKENS, VIEW, Dashboard
from tests.support.waiting import until

STATE = "what only the agent may know"
PAST_RUNS = 5
DATA = ["/api/session", "/api/runs", "/api/runs/any", "/api/spend", "/api/budgets", "/api/events", "/metrics"]


async def _spend(run, cost_usd):
    async with run.call() as call:
        call.record(model="m", usage={"input_tokens": 1}, cost_usd=cost_usd)


async def _fill():
    await budgets.set("past", limit_usd=100, match={"age": "past"})
    await budgets.set("teams", limit_usd=100, match={"age": "past"}, per="team")
    for number in range(PAST_RUNS):
        async with spendbus.meter(budget_usd=1, labels={"age": "past", "team": "ab"[number % 2]}) as run:
            await _spend(run, 0.5)
            run.save_state(STATE)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    home = tmp_path_factory.mktemp("web")
    try:
        with patch.dict(os.environ, SPENDBUS_HOME=str(home)), Dashboard({"SPENDBUS_WEB_HOSTS": "Spend.test"}) as web:
            asyncio.run(_fill())
            until(lambda: len(web.get("/api/runs?state=ended")["runs"]) == PAST_RUNS)
            yield web
    finally:
        embedded.stop(home)


def _events(response):
    for line in response:
        if line.startswith(b"event: "):
            yield line[7:].strip().decode(), json.loads(response.readline()[6:])


def test_runs_come_in_pages_newest_first(web):
    pages = [web.get(path := "/api/runs?label=age=past&limit=2")]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(web.get(f"{path}&cursor={cursor}"))
    assert [len(page["runs"]) for page in pages] == [2, 2, 1]
    starts = [run["started_at"] for page in pages for run in page["runs"]]
    assert starts == sorted(set(starts), reverse=True)
    assert len(web.get("/api/runs?label=age=past&label=team=b")["runs"]) == 2
    assert web.get("/api/runs?label=age=past&state=running") == {"runs": [], "next_cursor": None}


def test_a_run_has_its_timeline_but_never_its_saved_state(web):
    listed = web.get("/api/runs?label=age=past")
    run = web.get(f"/api/runs/{listed['runs'][0]['run_id']}")
    assert (run["cost_usd"], run["notices"], run["saved_state"]) == (0.5, ["info"], None)
    assert {"spend", "notice", "saved", "ended"} <= {step["kind"] for step in run["timeline"]}
    assert STATE not in json.dumps([listed, run])


@pytest.mark.parametrize("period", ["6h", "24h", "7d", "30d"])
def test_spend_by_a_label(web, period):
    spend = web.get(f"/api/spend?by=label:team&range={period}&utc_offset_min=345")
    assert {each["name"]: sum(each["usd"]) for each in spend["series"] if each["name"]} == {"a": 1.5, "b": 1}


def test_budgets_come_in_pages_with_their_burn(web):
    until(lambda: [each["spent_usd"] for each in web.get("/api/budgets")["budgets"]] == [2.5, 2.5])
    first = web.get("/api/budgets?limit=1")
    second = web.get(f"/api/budgets?limit=1&cursor={first['next_cursor']}")
    [past], [teams] = first["budgets"], second["budgets"]
    assert 2 <= past["usd_per_hour"] <= 2.5 and past["runs_out_at"]
    assert [(copy["value"], copy["spent_usd"]) for copy in teams["copies"]] == [("a", 1.5), ("b", 1)]
    assert second["next_cursor"] is None


def test_a_run_delivered_late_hides_no_burn():
    now, view, catalogue = datetime.now(UTC), View(), Catalogue()
    definition = Definition(shape=Shape(), limits=Limits())
    catalogue.evolve(BudgetSet(id="1", source="test", subject="org", time=now, revision=1, by="test", data=definition))
    usage = Usage(model_key="m", cost_nano_usd=10**9, cost_source="provider")
    for position, (run_id, time) in enumerate([("recent", now), ("late", now - timedelta(days=1))]):
        envelope = {"source": "test", "subject": run_id, "time": time}
        started = runs.RunStarted(id="1", seq=1, data=runs.Start(limits=Limits()), **envelope)
        view.take(position, fold([started, runs.UsageReported(id="2", seq=2, data=usage, **envelope)]))
    assert 0.8 <= burn.rates(view, catalogue, now.timestamp())["org", None] <= 1


@pytest.mark.parametrize(
    "query",
    [
        *(f"runs?{each}" for each in ("limit=0", "limit=1001", "cursor=x", "state=gone", "label=x", "lable=a=b")),
        *(f"spend?{each}" for each in ("range=1y", "by=team", "utc_offset_min=7")),
        "budgets?cursor=-1",
    ],
)
def test_a_bad_query_is_explained(web, query):
    status, answer = web.ask(f"/api/{query}")
    assert status == 400 and answer["error"]


@pytest.mark.parametrize("path", ["/api/runs/none", "/api/runs/%3E", "/api/none", "/static/%2E%2E/api.py"])
def test_what_does_not_exist(web, path):
    assert web.ask(path)[0] == 404


@pytest.mark.anyio
async def test_events_follow_a_run_that_only_the_abort_token_stops(web):
    def shown(test):
        return next(each for _, data in events for each in data if each["run_id"] == run.run_id and test(each))

    with web.open("/api/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = _events(response)
        assert next(events) == ("status", {"connected": True, "loaded": True})
        with pytest.raises(spendbus.RunStopped):
            async with spendbus.meter(timeout_s=30) as run:
                await _spend(run, 0.25)
                run.save_state(STATE)
                await asyncio.to_thread(shown, lambda each: each["cost_usd"] == 0.25)
                path = f"/api/runs/{run.run_id}/abort"
                assert web.ask(path, VIEW, "POST")[0] == 403
                assert web.ask(path, ABORT, "GET")[0] == 405
                assert web.ask(path, ABORT, "POST", origin="http://other.test")[0] == 403
                assert web.ask(path, ABORT, "POST", origin=web.url) == (202, {"run_id": run.run_id})
                while True:
                    async with run.call():
                        await asyncio.sleep(0.01)
        ended = shown(lambda each: each["state"] != "running")
    assert (ended["reason"], ended["saved_state"]) == ("operator", None)
    assert web.ask(path, ABORT, "POST")[0] == 409
    assert web.ask("/api/runs/none/abort", ABORT, "POST")[0] == 404


@pytest.mark.parametrize("token", [None, "wrong", VIEW[:-1], "é"])
def test_data_needs_a_token(web, token):
    assert {web.ask(path, token)[0] for path in DATA} == {401}
    assert web.ask(f"/api/runs?token={VIEW}", token)[0] == 401


@pytest.mark.parametrize(
    "headers",
    [
        *({"host": host} for host in ("other.test", "localhost.other.test", "[", "")),
        *({"origin": origin} for origin in ("http://other.test", "http://127.0.0.1", "null")),
    ],
)
def test_a_foreign_host_or_origin_is_refused_even_with_a_token(web, headers):
    assert {web.ask(path, ABORT, **headers)[0] for path in ("/", "/api/runs", "/api/events")} == {403}


def test_a_listed_host_is_served(web):
    assert web.ask("/api/session", host="spend.test", origin="https://spend.test") == (200, {"may_abort": False})


def test_the_page_needs_no_token_and_allows_no_foreign_code(web):
    with web.open("/", None) as response:
        assert response.status == 200
        assert "default-src 'self'" in response.headers["content-security-policy"]


def test_it_listens_on_loopback_and_status_says_where(web):
    listening = [each.laddr for each in psutil.Process(web.process.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", web.port)]
    status = commands.spendbus_json("status")
    assert (status["dashboard_url"].rstrip("/"), status["metrics_url"]) == (web.url, f"{web.url}/metrics")


def test_a_port_in_use(web):
    done = commands.spendbus("dashboard", "--port", web.port)
    assert done.returncode == 2 and "--port" in done.stderr


@pytest.mark.parametrize("token", ["", "short", ABORT])
def test_serve_web_needs_a_good_token(web, token):
    env = TOKENS | {"SPENDBUS_VIEW_TOKEN": token, "SPENDBUS_NATS_URL": f"nats://127.0.0.1:{web.port}"}
    done = commands.spendbus("serve", "web", "--port", 0, env=env)
    assert done.returncode == 2 and "SPENDBUS_VIEW_TOKEN" in done.stderr
