"""Logs that the real runtimes write against the simulator give its bill."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import claude_agent_sdk
import pytest

from spendbus.simulator.agents import PROMPT, Team, is_compaction
from spendbus.simulator.calls import MODEL, Billed
from tests.support.commands import spendbus_json

CLI = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"


def team(one_hour):
    def billed(request):
        full = request.turn == 2 and not filled and request.agent == "root" and not is_compaction(request)
        filled.extend([request] if full else [])
        return Billed(0, 1, 99_950) if full else Billed(300, 200, 4000, 500, one_hour)

    filled = []
    return Team(2, root_calls=5, subagent_calls=2, billed=billed)


def output_of(world, *command):
    how = {"env": os.environ | world.env | {"PWD": str(world.home)}, "cwd": world.home, "stdin": subprocess.DEVNULL}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60, check=True, **how).stdout


def assert_gives_the_bill(provider, *paths, sessions):
    assert any(is_compaction(call.request) for call in provider.calls)
    assert len({call.request.agent for call in provider.calls} - {"side"}) == 3
    report = spendbus_json("report", *paths, "--by", "run")
    assert report["cost_usd"] == pytest.approx(provider.bill_usd, abs=1e-6)
    assert report["tokens"]["output"] == sum(call.reply.billed.output for call in provider.calls)
    assert (report["unreadable"], len(report["rows"])) == ([], sessions)


def test_claude_codes_transcripts_and_streams(claude, tmp_path):
    provider = claude.script(team(one_hour=700))
    claude.compact_early()
    command = [CLI, "-p", PROMPT, "--model", MODEL, "--output-format", "stream-json", "--verbose"]
    first = output_of(claude, *command)
    resume = [*command, "--resume", json.loads(first.splitlines()[-1])["session_id"]]
    (streams := tmp_path / "streams").mkdir()
    for number, log in enumerate([first, output_of(claude, *resume), output_of(claude, *resume, "--fork-session")]):
        (streams / f"{number}.jsonl").write_text(log)
    transcripts = claude.home / ".claude"
    for paths in ([transcripts], [streams], [transcripts, streams]):
        assert_gives_the_bill(provider, *paths, sessions=2)


def test_opencodes_store(opencode):
    provider = opencode.script(team(one_hour=0))
    opencode.compact_early()
    assert opencode.run("--budget", 50)["state"] == "completed"
    folder = opencode.home / ".local/share/opencode"
    assert_gives_the_bill(provider, folder, sessions=1)
    with closing(sqlite3.connect(folder / "opencode.db")) as store:
        [(root,)] = store.execute("SELECT id FROM session_v2 WHERE parent_id IS NULL")
    output_of(opencode, "opencode", "run", "--standalone", "--session", root, "--fork", PROMPT)
    assert_gives_the_bill(provider, folder, sessions=2)
