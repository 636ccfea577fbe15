"""What a release stored must open, whole, in every later one. The files in tests/stored are never changed.

Version 1 was written on nats-server 2.10.25: three runs under shared budgets, and the outbox of a fourth.
"""

import shutil
import tarfile
from pathlib import Path

from spendbus.runner import outbox
from spendbus.settings import Site
from tests.support import commands
from tests.support.commands import spendbus_json

V1 = Path(__file__).parents[1] / "stored" / "v1"
STOPPED, LEFT_BEHIND = "2c0a4281d8cf96d4", "6e3ffe12f9136638"
COST_USD = 0.25 + 1.20 + 0.10


def unpack(name, into):
    with tarfile.open(V1 / name) as archive:
        archive.extractall(into, filter="data")


def assert_whole():
    replayed = spendbus_json("replay")
    assert (replayed["runs"], replayed["cost_usd"], replayed["problems"]) == (3, COST_USD, [])
    run = spendbus_json("show", STOPPED)
    assert (run["reason"], run["cost_usd"], run["saved_state"]) == ("budget_exceeded", 1.2, "Half done")
    assert run["notices"] == ["info", "warning", "critical", "exhausted"]
    copies = spendbus_json("budget", "show", "each")["copies"]
    assert [(copy["value"], copy["spent_usd"], copy["limit_usd"]) for copy in copies] == [
        ("a", 1.45, 2),
        ("b", 0.1, 10),
    ]


def test_a_store_opens_and_takes_an_outbox_that_was_left_behind(empty_home):
    unpack("store.tar.gz", empty_home)
    assert_whole()
    assert [run["run_id"] for run in spendbus_json("runs", "--label", "user=a", "--state", "failed")] == [STOPPED]
    (folder := outbox.folder_of(Site.from_environment())).mkdir(parents=True)
    shutil.copy(V1 / "outbox.jsonl", folder / f"{LEFT_BEHIND}.jsonl")
    run = spendbus_json("show", LEFT_BEHIND)
    assert (run["reason"], run["cost_usd"], run["saved_state"]) == ("runner_lost", 0.07, "Left behind")
    assert spendbus_json("replay")["problems"] == []
    assert spendbus_json("budget", "show", "each", "--for", "a")["spent_usd"] == 1.52


def test_a_backup_is_restored(empty_home, tmp_path):
    unpack("backup.tar.gz", tmp_path)
    restored = commands.spendbus("restore", tmp_path / "backup")
    assert restored.returncode == 0, restored.stderr
    assert_whole()


def test_an_export_replays_and_is_imported(empty_home):
    replayed = spendbus_json("replay", V1 / "export.jsonl")
    assert (replayed["runs"], replayed["cost_usd"], replayed["problems"]) == (3, COST_USD, [])
    spendbus_json("import", V1 / "export.jsonl")
    report = spendbus_json("report")
    assert (report["cost_usd"], report["unpriced_models"]) == (COST_USD, ["mystery-1"])
