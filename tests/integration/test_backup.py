import pytest

import spendbus
from tests.integration.loops import pay
from tests.support import commands
from tests.support.cluster import Cluster
from tests.support.commands import spendbus_json

pytestmark = pytest.mark.anyio


async def test_a_restored_backup_gives_the_same_reports_and_budgets(cluster, tmp_path, monkeypatch):
    async def spend(usd):
        async with spendbus.meter(budget_usd=1, labels={"user": "a"}) as run:
            await pay(run, usd)
            run.save_state("Kept")
        return run.run_id

    await spend(0.6)
    await spendbus.budgets.set("each", limit_usd=3, per="user", window="month")
    last = [await spend(0.02) for _ in range(70)][-1]  # Enough for the pool to file receipts.
    assert spendbus_json("replay")["problems"] == []
    before = spendbus_json("report", "--by", "run"), spendbus_json("budget", "list"), spendbus_json("show", last)
    assert commands.spendbus("backup", tmp_path / "backup").returncode == 0
    refused = commands.spendbus("restore", tmp_path / "backup")
    assert refused.returncode == 2 and "empty bus" in refused.stderr

    with Cluster(tmp_path / "new") as new:
        for name, value in new.environment("operator").items():
            monkeypatch.setenv(name, value)
        done = commands.spendbus("restore", tmp_path / "backup")
        assert done.returncode == 0, done.stderr
        assert spendbus_json("replay")["problems"] == []
        assert (
            spendbus_json("report", "--by", "run"),
            spendbus_json("budget", "list"),
            spendbus_json("show", last),
        ) == before
        await spend(0.3)
        assert spendbus_json("replay")["problems"] == []
        shown = spendbus_json("budget", "show", "each")
        assert (shown["spent_usd"], shown["notices"]) == (2.3, ["info", "warning"])
