"""What is particular to OpenCode. test_contract.py and test_faults.py hold the rest."""

import asyncio
import json
import sys
from unittest.mock import AsyncMock, Mock

import pytest

import spendbus
from spendbus.prices import UNPRICED
from spendbus.runner.opencode import headless, server, usage, wire
from spendbus.runner.opencode.adapter import Adapter
from spendbus.runner.opencode.sweeper import Sweeper
from spendbus.simulator.agents import PROMPT, Team, busywork
from spendbus.simulator.calls import Billed, Reply
from tests.support import commands
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio


def start(world, **more):
    return spendbus.opencode(**{"prompt": PROMPT, "cwd": world.home, "env": world.env} | more)


def refused(world, status=1, **how):
    provider = world.script(Team())
    done = commands.finish(world.start(**how))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines()), provider.calls) == (status, "", 1, [])
    return done.stderr


@pytest.mark.slow
def test_five_hundred_cheap_tool_calls_complete_under_the_default_budget(opencode):
    provider = opencode.script(Team(10, root_calls=2, subagent_calls=51, billed=lambda _: Billed.costing(0.003)))
    outcome = opencode.run()
    assert sum(len(call.reply.tools) for call in provider.calls) == 510
    assert (outcome["state"], outcome["budget_usd"], outcome["cost_usd"]) == ("completed", 5, provider.bill_usd)


async def test_a_model_priced_at_zero_is_free(opencode):
    opencode.script(Team(root_calls=3))
    seen = []
    assert await (run := start(opencode, model="simulated/free-1", on_activity=seen.append)) == "Done."
    assert (run.outcome.cost_usd, run.outcome.notices, run.outcome.unpriced_models) == (0, [], [])
    assert [each.text for each in seen] == ["read notes-root-0.md", "read notes-root-1.md", "Done."]


async def test_the_total_equals_the_bill_with_the_events_dropped_mid_run(opencode, monkeypatch):
    provider = opencode.script(Team(3, background=True, root_calls=3, subagent_calls=5, delay_s=0.05))
    on_event = headless._Work.on_event
    monkeypatch.setattr(headless._Work, "on_event", lambda *given: len(provider.calls) < 3 and on_event(*given))
    await (run := start(opencode))
    assert "part-3" in provider.calls[-1].request.text and provider.calls[-1].request.agent == "root"
    assert (run.outcome.cost_usd, run.outcome.incomplete) == (provider.bill_usd, False)


async def test_a_provider_whose_stream_shows_no_usage_is_counted_from_the_sessions(opencode, monkeypatch):
    monkeypatch.setattr(usage.Stream, "add", lambda *_: None)
    provider = opencode.script(Team(3))
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        await start(opencode, budget_usd=0.3)
    assert len({call.request.agent for call in provider.calls}) == 4
    assert stop.value.outcome.cost_usd == provider.bill_usd < 0.345 + 2 * 0.03


@pytest.mark.parametrize(
    ("status", "usage_shown", "cut", "incomplete"),
    [(200, True, False, False), (200, True, True, True), (200, False, False, True), (429, False, False, False)],
)
async def test_a_call_whose_usage_may_be_missing_is_marked(status, usage_shown, cut, incomplete):
    adapter = Adapter(meter := Mock(admit=AsyncMock(return_value=[])))
    await adapter.gate(wire.Gate(1, session := wire.Session("s"), wire.Model("m", "p"), "primary"))
    adapter.on_response(wire.Response("s", "primary", status))
    if usage_shown:
        adapter.on_response(wire.UsageLine("s", "primary", 'data: {"usage": {"prompt_tokens": 9}}'))
    adapter.on_response(wire.ResponseEnd("s", "primary", cut))
    adapter.settle(session)
    assert meter.mark_incomplete.called == incomplete
    assert any(UNPRICED in call.args for call in meter.record.mock_calls) == (status == 200 and not usage_shown)


@pytest.mark.parametrize("keep", [False, True])
async def test_only_a_session_left_running_is_deleted(tmp_path, keep):
    (binary := tmp_path / "opencode").write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    binary.chmod(0o755)
    (log := tmp_path / "opencode.log").touch()
    await Sweeper("ses_1", {"PATH": str(tmp_path)}).end(keep=keep)
    assert log.read_text() == ("" if keep else "session delete --standalone ses_1\n")


async def test_a_title_call_counts(opencode, monkeypatch):
    monkeypatch.setattr(headless, "title", lambda _: None)
    provider = opencode.script(Team(root_calls=4))
    await (run := start(opencode))
    assert [call.request.agent for call in provider.calls].count("side") == 1
    assert run.outcome.cost_usd == provider.bill_usd == 0.15


async def test_cancelling_the_caller_ends_the_run(opencode):
    provider = opencode.script(lambda r: Reply(tools=[busywork(r)], delay_s=60 if r.turn == 2 else 0))
    task = asyncio.ensure_future(run := start(opencode))
    await eventually(lambda: len(provider.calls) == 3)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (run.outcome.state, run.outcome.incomplete, len(provider.calls)) == ("cancelled", True, 3)
    assert 0.06 <= run.outcome.cost_usd < 0.09


async def test_the_users_plugins_and_permissions_stand_and_saving_needs_no_permission(opencode, cluster, tmp_path):
    (plugin := opencode.home / "plugin").mkdir()
    (plugin / "index.js").write_text(
        'export default {id: "mine", setup: (c) => c.session.hook("context", (r) => '
        '{r.system.push({type: "text", text: "from my plugin"})}).then(() => {})}'
    )
    (folder := opencode.home / ".config/opencode").mkdir(parents=True)
    rules = [
        {"action": "*", "resource": "*", "effect": "deny"},
        {"action": "shell", "resource": "*", "effect": "allow"},
    ]
    (folder / "opencode.json").write_text(json.dumps({"plugins": [{"package": str(plugin)}], "permissions": rules}))
    tools = [("shell", {"command": "env"}), ("task_update", {"state": "Kept"})]
    provider = opencode.script(lambda r: Reply("Done.") if r.turn else Reply(tools=tools))
    await (run := start(opencode))
    told = provider.calls[-1].request
    assert "from my plugin" in told.text and not {"read", "write", "subagent"} & set(told.tools)
    assert run.run_id in told.text and cluster.url not in told.text
    assert run.outcome.saved_state == "Kept"


async def test_a_discount_is_not_taken_off_the_users_own_rates(opencode, tmp_path):
    (prices := tmp_path / "prices.toml").write_text("discount_percent = 50")
    provider = opencode.script(Team(root_calls=1))
    await (run := start(opencode, prices=prices))
    assert run.outcome.cost_usd == provider.bill_usd


@pytest.mark.parametrize("allowed", [False, True])
def test_a_permission_question_with_nobody_to_answer(opencode, allowed):
    opencode.config["permissions"] = [{"action": "shell", "resource": "*", "effect": "ask"}]
    opencode.script(lambda r: Reply("Done.") if r.turn else Reply(tools=[("shell", {"command": "touch made"})]))
    outcome = opencode.run(*(["--allowed-tools", "shell"] if allowed else []))
    assert (opencode.home / "made").exists() == allowed == (outcome["state"] == "completed")
    if not allowed:
        assert (outcome["status"], outcome["reason"], outcome["cost_usd"]) == (1, "needs_answer", 0.03)
        assert "--allowed-tools shell" in outcome["error"]


def test_a_question_to_the_user_ends_the_run(opencode):
    question = {"question": "Which?", "header": "Pick", "options": [{"label": "a", "description": "A"}]}
    opencode.script(lambda _: Reply(tools=[("question", {"questions": [question]})]))
    outcome = opencode.run()
    assert (outcome["status"], outcome["reason"], outcome["cost_usd"]) == (1, "needs_answer", 0.03)


def test_a_missing_binary(opencode, tmp_path):
    assert "not on PATH" in refused(opencode, env={"PATH": str(tmp_path)})


def test_a_v1_binary(opencode, tmp_path):
    """V1 starts the same way, and answers a path that it does not know with its web page."""
    (binary := tmp_path / "opencode").write_text(
        f"#!{sys.executable}\nfrom http.server import *\n"
        "server = HTTPServer(('127.0.0.1', 0), SimpleHTTPRequestHandler)\n"
        "print(f'opencode server listening on http://127.0.0.1:{server.server_port}', flush=True)\n"
        "server.serve_forever()\n"
    )
    binary.chmod(0o755)
    assert "is not OpenCode V2" in refused(opencode, env={"PATH": str(tmp_path)})


def test_an_unknown_model_name(opencode):
    assert "opencode models" in refused(opencode, model="nothing/here", status=2)


async def test_a_gate_that_does_not_load_stops_the_start(opencode, monkeypatch, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/index.js").write_text("throw new Error('broken')")
    monkeypatch.setattr(server, "PLUGIN", tmp_path / "broken")
    provider = opencode.script(Team())
    with pytest.raises(spendbus.RuntimeUnfit, match="did not load the spendbus gate"):
        await (run := start(opencode))
    assert (run.outcome, provider.calls) == (None, [])


@pytest.mark.parametrize("over_http", [False, True])
async def test_a_background_childs_start_does_not_end_the_hold_of_its_parents_next_call(over_http):
    adapter = Adapter(meter := Mock(admit=AsyncMock(return_value=[])))
    parent = wire.Gate(1, wire.Session("s"), wire.Model("m", "p"), "primary")
    await adapter.gate(parent)
    if over_http:  # Otherwise the child is the only sign that the parent's call has been answered.
        adapter.on_response(wire.Response("s", "primary", 200))
        await adapter.gate(parent)
    adapter.before_gate(wire.Gate(2, wire.Session("child", parent="s"), parent.model, "primary"))
    adapter.release_blind_parents()
    assert meter.gate.leave.called != over_http
