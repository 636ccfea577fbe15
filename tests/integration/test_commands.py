import json

import pytest

import spendbus
from tests.integration.loops import pay
from tests.support import commands
from tests.support.commands import spendbus_json


@pytest.mark.anyio
async def test_the_commands_agree_on_a_record_and_replay_finds_what_was_changed(empty_home, tmp_path):
    async with spendbus.meter(budget_usd=1, labels={"team": "[red]web\x1b[2J"}) as first:
        await pay(first, 0.5)
        await pay(first, 0.25)
        first.save_state("a private plan")
    async with spendbus.meter() as second:
        await pay(second, 0.1)

    listed = spendbus_json("runs")
    assert [(each["run_id"], each["cost_usd"]) for each in listed] == [(second.run_id, 0.1), (first.run_id, 0.75)]
    assert (listed[1]["notices"], listed[1]["saved_state"]) == (["info", "warning"], "a private plan")

    shown = commands.spendbus("show", first.run_id).stdout
    for part in ("$0.75 of $1.00", "notice warning", "ended completed", "a private plan", r"[red]web\x1b[2J"):
        assert part in shown

    export = commands.spendbus("export").stdout
    lines = export.splitlines()
    assert {json.loads(line)["specversion"] for line in lines} == {"1.0"}
    assert "a private plan" not in export

    status = spendbus_json("status")
    assert status["services"] == {name: {"healthy": True, "lag": 0} for name in ("ledger", "policy")}
    assert status["events"] == len(lines) - 2

    file = tmp_path / "export.jsonl"
    file.write_text("\n".join(lines[::-1] + lines[:3]), encoding="utf-8-sig", newline="\r\n")
    for replayed in (spendbus_json("replay"), spendbus_json("replay", file)):
        assert (replayed["runs"], replayed["cost_usd"], replayed["problems"]) == (2, 0.85, [])

    file.write_text("\n".join([lines[0], lines[1][:40], *lines[2:]]))
    problems = spendbus_json("replay", file, status=1)["problems"]
    assert {problem["kind"] for problem in problems} >= {"unreadable", "gap", "unfounded_decision"}
