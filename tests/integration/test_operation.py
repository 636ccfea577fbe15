import json
import signal

import httpx
import pytest

import spendbus
from spendbus.bus import embedded, server, streams
from tests.integration.loops import pay
from tests.support import commands
from tests.support.commands import spendbus_json
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.anyio


async def test_a_retention_leaves_totals_reports_and_replay_right(cluster, tmp_path):
    await spendbus.budgets.set("all", limit_usd=2)
    async with spendbus.meter(budget_usd=1) as old:
        await pay(old, 0.8)
    async with await cluster.connect("operator") as bus, spendbus.meter(budget_usd=1) as straddling:
        await pay(straddling, 0.3)
        await eventually(lambda: spendbus_json("budget", "show", "all")["spent_usd"] == 1.1)
        await streams.provision(bus, retention_s=0.5)

        async def gone():
            return not (await streams.state(bus, streams.EVENTS))["messages"]

        await eventually(gone)
        await streams.provision(bus, retention_s=0)
        await pay(straddling, 0.3)
    shown = spendbus_json("show", straddling.run_id)
    assert (shown["cost_usd"], shown["budget_usd"], shown["incomplete"]) == (0.6, 1, False)
    assert spendbus_json("show", old.run_id)["cost_usd"] == 0.8
    (export := tmp_path / "export.jsonl").write_text(commands.spendbus("export").stdout)
    for replayed in (spendbus_json("replay", "--rebuild"), spendbus_json("replay", export)):
        assert (replayed["cost_usd"], replayed["expired_runs"], replayed["problems"]) == (1.4, 2, [])
    other = {"SPENDBUS_HOME": str(tmp_path / "other"), "SPENDBUS_NATS_URL": "", "SPENDBUS_NATS_CREDS": ""}
    try:
        spendbus_json("import", export, env=other)
        assert spendbus_json("report", env=other)["cost_usd"] == spendbus_json("report")["cost_usd"] == 1.4
    finally:
        embedded.stop(tmp_path / "other")
    assert "7d" in commands.spendbus("provision", "--retention", "1h").stderr


def test_probes_and_status_tell_the_truth_and_sigterm_drains(cluster):
    def probe(path):
        try:
            return httpx.get(f"http://127.0.0.1:{port}/{path}", trust_env=False).status_code
        except httpx.ConnectError:
            return None

    cluster.kill("policy")
    assert "no policy service answers" in spendbus_json("status", status=1)["problems"][0]
    port = server.free_port()
    service = commands.start("serve", "policy", "--port", port, env=cluster.environment("service"))
    try:
        until(lambda: probe("readyz") == 200)
        assert spendbus_json("status")["problems"] == []
        cluster.kill("nats")
        until(lambda: probe("readyz") == 503)
        assert probe("healthz") == 200
        cluster.start("nats")
        until(lambda: probe("readyz") == 200)
    finally:
        service.send_signal(signal.SIGTERM)
        done = commands.finish(service)
    assert done.returncode == 0
    assert {json.loads(line)["event"] for line in done.stderr.splitlines()} >= {"serving"}


def test_the_image_never_falls_back_to_an_embedded_bus(empty_home):
    done = commands.spendbus("runs", env={"SPENDBUS_NO_EMBEDDED": "1"})
    assert (done.returncode, empty_home.exists()) == (2, False) and "SPENDBUS_NATS_URL" in done.stderr
