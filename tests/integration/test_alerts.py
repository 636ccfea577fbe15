import base64
import json
import re
import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks.webhooks import Webhook

from spendbus import budgets
from spendbus.bus import lag, streams
from spendbus.errors import SettingsError
from spendbus.web.counts import MOST_VALUES, OTHER, Dimension
from spendbus.web.metrics import namespace_from_environment
from spendbus.web.webhooks import Endpoint, slack_message
from spendbus_events.decisions import Notice, NoticeIssued
from tests.integration.plain import PlainRun, runner_client, settled
from tests.support import commands
from tests.support.dashboard import Dashboard
from tests.support.tools import tool
from tests.support.waiting import eventually

INFRA = Path(__file__).parents[2] / "infra"
NASTY = 'a"b\\\n<!channel> <http://127.0.0.1|x> &'
SECRET = "whsec_" + base64.b64encode(b"k" * 32).decode()


def promtool(*arguments, text=None):
    command = [tool("promtool", "it comes with Prometheus"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def scrape(web):
    with web.open("/metrics") as response:
        return response.read().decode()


def samples(web):
    return {
        (sample.name.removeprefix("devbot_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(scrape(web))
        for sample in family.samples
    }


@contextmanager
def endpoint(answer):
    """Gives its URL and the requests so far. `answer` gives the status for a request's headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append((self.path, dict(self.headers), body))
            self.send_response(answer(self.headers))
            self.send_header("location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/private-path", requests
        finally:
            server.shutdown()


@pytest.mark.anyio
async def test_replicas_agree_on_metrics_through_repeats_and_a_restart_of_the_bus(cluster):
    env = cluster.environment("service") | {"SPENDBUS_METRICS_NAMESPACE": "devbot"}
    await budgets.set("org", limit_usd=2)
    wanted = {
        **{("cost_budget_event_total", NASTY, level): 1 for level in ("info", "warning", "critical", "exhausted")},
        ("aborts_total", "budget_exceeded", "run"): 1,
        ("spend_usd_total", NASTY): 1.2,
        ("model_spend_usd_total", "m"): 1.2,
        ("unpriced_runs_total",): 1,
        ("unpriced_tokens_total", NASTY): 7,
        ("live_runs",): 1,
        ("shared_budget_fill_ratio", "org"): 0.6,
        ("shared_budget_event_total", "org", "info"): 1,
        ("set_aside_events_total",): 1,
        ("usage_to_decision_seconds_count",): 6,
        ("consumer_lag", "ledger"): 0,
        ("consumer_lag", "policy"): 0,
    }
    with Dashboard(env) as first:
        async with runner_client(cluster) as client:
            run, imported = PlainRun(client), PlainRun(client)
            await imported.start(origin="imported", labels={"label": NASTY})
            await imported.spend(2, 500)
            await run.start(labels={"label": NASTY})
            for seq, cents in enumerate((50, 75, 90, 100, 120), 2):
                await run.spend(seq, cents)
                await run.spend(seq, cents)
            await run.event(7, "usage", {"model_key": NASTY, "cost_source": "unknown", "tokens": {"input": 7}})
            await run.send(b"not an event")
        await eventually(lambda: wanted.items() <= samples(first).items())
        cluster.kill("nats")
        await eventually(lambda: samples(first)["bus_up",] == 0)
        cluster.start("nats")
        with Dashboard(env) as second:
            await eventually(lambda: wanted.items() <= (now := samples(first)).items() and now == samples(second))
        assert first.ask("/metrics", None)[0] == 401
        text, names = scrape(first), {name for name, *_ in samples(first)}
    for file in ("prometheus/alerts.yml", "grafana/dashboard.json"):
        named = set(re.findall(r"(?:spendbus|\{namespace\})_(\w+)", (INFRA / file).read_text()))
        assert named and named <= names
    promtool("check", "metrics", text=text)


@pytest.mark.anyio
async def test_webhooks_are_signed_retried_and_delay_no_decision(cluster):
    answering, tried = threading.Event(), set()

    def answer(headers):
        again = headers["webhook-id"] in tried
        tried.add(headers["webhook-id"])
        answering.wait(30)
        return 204 if again else 307

    async def delivered():
        return not await lag.of(bus, streams.WEBHOOKS)

    await budgets.set("org", limit_usd=2, match={"team": NASTY})
    async with runner_client(cluster) as client, await cluster.connect("operator") as bus:
        earlier, run = PlainRun(client), await PlainRun(client).listen()
        await earlier.start()
        await earlier.spend(2, 50)
        await settled(bus)
        with endpoint(answer) as (url, requests):
            settings = {"SPENDBUS_WEBHOOK_URL": url, "SPENDBUS_WEBHOOK_SECRET": SECRET, "no_proxy": "127.0.0.1"}
            env = cluster.environment("service") | settings
            with Dashboard(env) as first, Dashboard(env) as second:
                await run.start(labels={"team": NASTY})
                await run.spend(2, 50)
                await eventually(lambda: requests)
                await run.spend(3, 120)
                await eventually(lambda: run.heard == ["info", "budget_exceeded"] and len(requests) == 3)
                answering.set()
                await eventually(delivered)
                for each in (first, second):
                    each.process.terminate()
                logs = "".join(commands.finish(each.process).stderr for each in (first, second))
    assert [path for path, *_ in requests] == ["/private-path"] * 6
    events = {headers["webhook-id"]: Webhook(SECRET).verify(body, headers) for _, headers, body in requests}
    assert sorted(event["subject"] for event in events.values()) == [run.id, run.id, "org"]
    for event in events.values():
        if event["subject"] == "org":
            assert run.id not in json.dumps(event)
        else:
            assert event["data"]["labels"] == {"team": NASTY}
    assert logs.count("webhook_failed") == 3
    assert "private-path" not in logs and SECRET[6:] not in logs


@pytest.mark.anyio
async def test_slack_hears_of_a_decision_made_while_the_web_service_was_down(cluster):
    with endpoint(lambda _: 200) as (url, requests):
        settings = {"SPENDBUS_WEBHOOK_URL": url, "SPENDBUS_WEBHOOK_FORMAT": "slack", "no_proxy": "127.0.0.1"}
        env = cluster.environment("service") | settings
        with Dashboard(env):
            pass
        async with runner_client(cluster) as client:
            run = await PlainRun(client).listen()
            await run.start()
            await run.spend(2, 120)
            await eventually(lambda: run.heard)
        with Dashboard(env) as web:
            [(_, _, body)] = await eventually(lambda: requests)
            await eventually(lambda: samples(web).get(("spendbus_consumer_lag", "webhooks")) == 0)
        refused = commands.spendbus("dashboard", "--port", 0, env=env | {"SPENDBUS_WEBHOOK_FORMAT": "xml"})
    assert json.loads(body)["text"] == f"Run {run.id}: aborted (budget_exceeded), $1.20 of $1.00"
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)


def test_the_rules_pass_their_unit_tests():
    promtool("check", "rules", INFRA / "prometheus/alerts.yml")
    promtool("test", "rules", INFRA / "prometheus/alerts_test.yml")


def test_values_past_the_bound_count_as_one_in_any_order_of_reading():
    forwards, backwards, times = Dimension(), Dimension(), range(MOST_VALUES + 50)
    for dimension, order in ((forwards, times), (backwards, reversed(times))):
        for at_s in order:
            dimension.of(f"v{at_s}", at_s)["info"] += 1
    assert forwards.bounded() == backwards.bounded()
    assert (len(forwards.bounded()), forwards.bounded()[OTHER]["info"]) == (MOST_VALUES + 1, 50)


def test_slack_gets_users_text_only_as_plain_text():
    data = Notice(level="inactive", text=NASTY, model=NASTY, total_nano_usd=0, limit_nano_usd=10**9, seq=2)
    notice = NoticeIssued(id="r:inactive", source="test", subject="r", time=datetime.now(UTC), data=data)
    message = slack_message(notice, {str(each): "&" * 256 for each in range(32)})
    [block] = message["blocks"]
    assert message["text"] == "Run r: inactive, $0.00 of $1.00"
    assert block["text"]["type"] == "plain_text" and len(block["text"]["text"]) <= 3000
    assert "\\n&lt;!channel&gt;" in block["text"]["text"] and "<" not in json.dumps(message)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("METRICS_NAMESPACE", "dev-bot"),
        ("WEBHOOK_URL", "ftp://127.0.0.1/private"),
        ("WEBHOOK_URL", "http://127.0.0.1:private/"),
        ("WEBHOOK_URL", "http://127.0.0.1:99999/private"),
        ("WEBHOOK_FORMAT", "xml"),
        ("WEBHOOK_SECRET", ""),
        ("WEBHOOK_SECRET", "private!"),
    ],
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, name, value):
    for each, text in {"WEBHOOK_URL": "http://127.0.0.1/private", "WEBHOOK_SECRET": SECRET, name: value}.items():
        monkeypatch.setenv(f"SPENDBUS_{each}", text)
    with pytest.raises(SettingsError, match=f"^SPENDBUS_{name} must") as refusal:
        namespace_from_environment(), Endpoint.from_environment()
    assert "private" not in str(refusal.value)
