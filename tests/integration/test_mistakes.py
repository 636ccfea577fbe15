"""Each mistake gives one clear line."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest

import spendbus
from spendbus.bus import embedded
from tests.support import commands
from tests.support.cluster import Cluster


def complaint(*arguments, status, env=None):
    done = commands.spendbus(*arguments, env=env)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "env", "named"),
    [
        (["run", "task"], {"AGENT_BUDGET_USD": "nan"}, "AGENT_BUDGET_USD"),
        (["run", "task", "--prices", "missing.toml"], {}, "missing.toml"),
        (["runs", "--limit", "0"], {}, "--limit"),
        (["replay", __file__], {}, "not a spendbus export"),
    ],
)
def test_a_bad_setting_starts_nothing(empty_home, arguments, env, named):
    assert named in complaint(*arguments, env=env, status=2)
    assert embedded.find(empty_home) is None


@pytest.mark.parametrize(("command", "run_id"), [("show", "nonesuch"), ("abort", "not.a *run")])
def test_an_unknown_run(home, command, run_id):
    assert f"there is no run {run_id!r}" in complaint(command, run_id, status=2)


def test_an_unreachable_server_is_named_without_its_password(empty_home):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{not_listening.getsockname()[1]}"
        line = complaint("runs", env={"SPENDBUS_NATS_URL": f"nats://ann:hunter2@{place}"}, status=1)
    assert place in line and "SPENDBUS_NATS_URL" in line
    assert "hunter2" not in line


@pytest.mark.anyio
async def test_a_server_that_is_too_old(empty_home):
    async def old_server(reader, writer):
        writer.write(b"INFO %s\r\n" % json.dumps({"version": "2.9.10", "max_payload": 1 << 20}).encode())
        async for line in reader:
            if line.startswith(b"PING"):
                writer.write(b"PONG\r\n")
        writer.close()

    async with await asyncio.start_server(old_server, "127.0.0.1", 0) as stub:
        env = {"SPENDBUS_NATS_URL": f"nats://127.0.0.1:{stub.sockets[0].getsockname()[1]}"}
        line = await asyncio.to_thread(complaint, "runs", env=env, status=1)
    assert "2.9.10" in line and "2.10.25 or newer" in line


@pytest.mark.anyio
async def test_an_unprovisioned_server(tmp_path, monkeypatch):
    monkeypatch.setattr("spendbus.runner.lease.ADMISSION_S", 1)  # nats-server 2.10 tells a runner by silence alone.
    bare = Cluster(tmp_path / "cluster")
    try:
        bare.start("nats")
        for role, *arguments in (("operator", "runs"), ("operator", "status"), ("service", "serve", "ledger")):
            assert "spendbus provision" in complaint(*arguments, env=bare.environment(role), status=1)
        for name, value in bare.environment("runner").items():
            monkeypatch.setenv(name, value)
        with pytest.raises(spendbus.BusError, match="spendbus provision"):
            async with spendbus.meter():
                pass
    finally:
        bare.kill(*bare.processes)


IMPORTING = """
import logging, threading, psutil, structlog, spendbus

for name in spendbus.__all__:
    getattr(spendbus, name)
assert not structlog.is_configured() and not logging.root.handlers
assert threading.active_count() == 1 and not psutil.Process().children()
"""


def test_importing_configures_no_logging_and_starts_nothing(empty_home):
    done = subprocess.run([sys.executable, "-c", IMPORTING], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not empty_home.exists()
