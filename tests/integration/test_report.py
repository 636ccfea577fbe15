import csv
import io
import json

import pytest

import spendbus
from spendbus.bus import embedded
from tests.integration.loops import pay
from tests.support import commands
from tests.support.commands import spendbus_json

pytestmark = pytest.mark.anyio


def transcript(path, calls):
    usage = {"input_tokens": 2000, "output_tokens": 1600}
    lines = [
        {
            "type": "assistant",
            "sessionId": "session-1",
            "requestId": f"req_{number}",
            "timestamp": f"2026-03-01T10:{10 * number:02}:00Z",
            "message": {
                "id": f"msg_{number}",
                "model": "claude-sonnet-4-6",
                "usage": usage,
                "content": [{"type": "text", "text": "a secret"}],
            },
        }
        for number in range(calls)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


async def test_reports_and_an_export_imported_into_an_empty_bus(empty_home, tmp_path):
    for team, usd in (("=web", 0.6), ("=web", 0.3), ("data", 0.05)):
        async with spendbus.meter(budget_usd=1, labels={"team": team}) as run:
            await pay(run, usd)
    (export := tmp_path / "export.jsonl").write_text(commands.spendbus("export").stdout)
    by = ("--by", "day,provider,model,run,label:team")
    report = spendbus_json("report", *by)
    assert (report["cost_usd"], len(report["rows"])) == (0.95, 3)
    assert spendbus_json("report", "--label", "team=data", "--since", "1d")["cost_usd"] == 0.05
    assert spendbus_json("report", "--until", "2020-01-01")["rows"] == []
    rows = list(csv.DictReader(io.StringIO(commands.spendbus("report", "--by", "label:team", "--csv").stdout)))
    assert [(row["label:team"], float(row["cost_usd"])) for row in rows] == [("'=web", 0.9), ("data", 0.05)]
    (prices := tmp_path / "prices.toml").write_text("[models.m]\ninput = 10\noutput = 100\n")
    repriced = spendbus_json("report", "--prices", prices)
    assert (repriced["cost_usd"], repriced["recorded_cost_usd"], repriced["marks"]) == (0.06, 0.95, ["estimated"])
    assert [(each["value"], each["runs"]) for each in spendbus_json("suggest", "--per", "team")] == [
        ("=web", 2),
        ("data", 1),
    ]
    assert spendbus_json("import", export)["runs"] == 0

    other = {"SPENDBUS_HOME": str(tmp_path / "other")}
    try:
        assert [spendbus_json("import", export, env=other)["runs"] for _ in range(2)] == [3, 0]
        assert spendbus_json("report", *by, env=other) == report
        assert "spendbus.notice" in export.read_text()
        assert "spendbus.notice" not in commands.spendbus("export", env=other).stdout
    finally:
        embedded.stop(tmp_path / "other")


def test_importing_a_log_again_counts_only_what_is_new(empty_home, tmp_path):
    transcript(log := tmp_path / "session-1.jsonl", 2)
    assert [spendbus_json("import", log)["runs"] for _ in range(2)] == [1, 0]
    transcript(log, 5)
    assert spendbus_json("import", log)["runs"] == 1
    assert spendbus_json("report")["rows"] == spendbus_json("report", log)["rows"]
    replayed = spendbus_json("replay")
    assert (replayed["runs"], replayed["cost_usd"], replayed["problems"]) == (1, 0.15, [])
    assert "secret" not in commands.spendbus("export").stdout
