import asyncio
import stat
from contextlib import suppress

import msgspec
import psutil
import pytest

import spendbus
from spendbus.bus import embedded
from tests.integration.loops import pay
from tests.support import commands
from tests.support.waiting import until


def processes_of(home):
    host = psutil.Process(embedded.find(home).pid)
    return [host, *host.children(recursive=True)]


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_concurrent_commands_share_one_private_bus_and_stop_leaves_no_process(empty_home):
    assert commands.spendbus_json("status")["nats_url"] is None
    assert embedded.find(empty_home) is None

    starting = [commands.start("provision", env={"ANTHROPIC_API_KEY": "not-a-key"}) for _ in range(3)]
    [(status, said)] = {(done.returncode, done.stderr) for done in map(commands.finish, starting)}

    assert status == 0 and "nats://127.0.0.1:" in said
    folder = embedded.Folder(empty_home).path
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*.nk")} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    processes = processes_of(empty_home)
    assert [process.name() for process in processes].count("nats-server") == 1
    assert "ANTHROPIC_API_KEY" not in processes[0].environ()

    assert commands.spendbus("stop").returncode == 0
    until(lambda: not alive(processes), timeout_s=1)


@pytest.mark.anyio
async def test_the_bus_stays_for_a_quiet_run_and_then_exits_with_its_events_kept(empty_home, monkeypatch):
    monkeypatch.setenv("SPENDBUS_IDLE_EXIT_S", "0.5")
    with pytest.raises(spendbus.RunStopped):
        async with spendbus.meter(timeout_s=1.2) as run:
            processes = processes_of(empty_home)
            await pay(run, 0.25)
            await asyncio.Event().wait()
    assert embedded.Folder(empty_home).last_endpoint().pid == processes[0].pid

    until(lambda: not alive(processes))

    monkeypatch.delenv("SPENDBUS_IDLE_EXIT_S")
    assert commands.spendbus_json("show", run.run_id)["cost_usd"] == 0.25


@pytest.mark.anyio
async def test_an_older_releases_bus_is_replaced_without_cutting_off_a_live_run(empty_home):
    folder = embedded.Folder(empty_home)
    async with spendbus.meter(budget_usd=1) as run:
        await pay(run, 0.25)
        older = processes_of(empty_home)
        endpoint = msgspec.structs.replace(folder.last_endpoint(), version=(0, 0, 1))
        folder.endpoint.write_bytes(msgspec.json.encode(endpoint))

        listed = await asyncio.to_thread(commands.spendbus_json, "runs")

        assert [each["state"] for each in listed] == ["running"]
        assert not alive(older)
        await pay(run, 0.5)

    replayed = commands.spendbus_json("replay")
    assert (run.outcome.state, replayed["cost_usd"], replayed["problems"]) == ("completed", 0.75, [])
