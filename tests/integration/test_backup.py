import pytest

import spendbus
from spendbus.runner.outbox import Outbox
from spendbus.settings import Site
from tests.integration.loops import pay
from tests.support import commands
from tests.support.cluster import Cluster
from tests.support.commands import spendbus_json
from tests.unit.given import started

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
        left = Outbox.create(Site.from_environment(), "run")  # It must not be delivered before the restore.
        left.add(started())
        left.close()
        assert commands.spendbus("status").returncode == 0
        done = commands.spendbus("restore", tmp_path / "backup")
        left.path.unlink()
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
