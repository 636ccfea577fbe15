"""Break a cluster under live runs, then audit it. It needs Linux, root, iproute2 and nftables."""

import argparse
import asyncio
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from spendbus import budgets
from spendbus.bus import lag, streams
from spendbus.errors import BusError
from tests.chaos import auditor, faults, tampering
from tests.chaos.deployment import HOSTS, LEASE_S, LOST_AFTER_S, SERVERS, SERVICES, WORKERS, Deployment
from tests.chaos.network import Network
from tests.support import commands

_LEAST_RUNS = 200
_RECOVERY_S = 60
_NEW_BUDGET_S = 4


class Round:
    def __init__(self, deployment):
        self.deployment = deployment
        self.folder = deployment.folder
        self.problems = deployment.problems
        self.limits = {}
        self.recoveries_s = []

    async def set_up(self):
        os.environ.update(self.deployment.environment("operator"))
        self.deployment.start(*SERVERS)
        async with asyncio.timeout(_RECOVERY_S):
            while True:
                with suppress(BusError):
                    await (await self.deployment.connect()).close()
                    break
                await asyncio.sleep(0.05)
        provisioned = commands.spendbus("provision", "--replicas", 3)  # There is no leader yet.
        assert provisioned.returncode == 0, provisioned.stderr
        self.deployment.start(*SERVICES)
        await self._set_budget("org", 100_000)
        await self._set_budget("groups", 2, per="group", match={"grouped": "yes"})
        await self._new_team(0)
        self.deployment.start(*WORKERS)

    async def strike(self, plan):
        operator = asyncio.create_task(self._operate())
        try:
            await self._until_working()
            for number, fault in enumerate(plan, 1):
                struck = await fault.strike(self.deployment)
                self.recoveries_s.append(await self._until_working())
                what = f"{fault.kind} {' '.join(struck)} for {fault.seconds:.1f} s"
                print(
                    f"{time.strftime('%T')} {number:3} {what}, working {self.recoveries_s[-1]:.1f} s later", flush=True
                )
            while len({line["run"] for line in self._lines("bill")}) < _LEAST_RUNS:
                await self._until_working()
        except TimeoutError:
            self.problems.append(f"stuck: no leader or no new call {_RECOVERY_S} s after a fault")
        finally:
            operator.cancel()

    async def settle(self):
        (self.folder / "stop").touch()
        deadline_s = time.monotonic() + _RECOVERY_S
        for name in WORKERS:
            process = self.deployment.processes[name]
            while process.poll() is None and time.monotonic() < deadline_s:
                await asyncio.sleep(0.1)
            if process.returncode != 0:
                self.problems.append(f"stuck: {name} did not finish its runs (status {process.returncode})")
                self.deployment.kill(name)
            self.deployment.processes.pop(name, None)
        deadline_s = time.monotonic() + _RECOVERY_S + LOST_AFTER_S
        while time.monotonic() < deadline_s:
            self.deployment.revive()
            with suppress(BusError):
                async with await self.deployment.connect() as bus:
                    running = (await streams.state(bus, streams.RUNNING))["messages"]
                    if not running + sum([await lag.of(bus, service) for service in streams.SERVICES]):
                        return
            await asyncio.sleep(0.5)
        self.problems.append("stuck: the services did not catch up")

    async def evidence(self):
        replay = commands.spendbus("replay", "--json")
        return auditor.Evidence(
            journals=auditor.read_journals(self.folder),
            killed=self.deployment.killed,
            limits=self.limits,
            lease_s=LEASE_S,
            streams=await auditor.read_streams(self.deployment.url, self.deployment.creds("operator")),
            shown={run["run_id"]: run for run in commands.spendbus_json("runs", "--limit", 1_000_000)},
            replay=(json.loads(replay.stdout)["problems"] if replay.stdout else [])
            or [replay.stderr] * bool(replay.returncode),
        )

    async def _set_budget(self, name, limit_usd, **shape):
        self.limits[name] = round(limit_usd * 1e9)
        while True:
            with suppress(BusError):
                return await budgets.set(name, limit_usd=limit_usd, **shape)
            await asyncio.sleep(0.5)

    async def _new_team(self, number):
        await self._set_budget(name := f"team{number}", (0.5, 1, 2)[number % 3], match={"team": name})
        (self.folder / "team.new").write_text(name)
        (self.folder / "team.new").rename(self.folder / "team")

    async def _operate(self):
        for number in itertools.count(1):
            await asyncio.sleep(_NEW_BUDGET_S)
            await self._new_team(number)

    def _lines(self, kind):
        return [line for lines in auditor.read_journals(self.folder).values() for line in lines if line["kind"] == kind]

    async def _until_working(self):
        """Until a new run has started and made a call, so that the next fault meets live traffic."""
        began_s, started = time.monotonic(), set()
        offsets = Counter({path: path.read_bytes().rfind(b"\n") + 1 for path in self.folder.glob("*.journal")})
        async with asyncio.timeout(_RECOVERY_S):
            while True:
                self.deployment.revive()
                for path in self.folder.glob("*.journal"):
                    with path.open("rb") as file:
                        file.seek(offsets[path])
                        lines = file.read().split(b"\n")[:-1]
                    offsets[path] += sum(len(line) + 1 for line in lines)
                    for line in map(json.loads, lines):
                        if line["kind"] == "start":
                            started.add(line["run"])
                        elif line["kind"] == "bill" and line["run"] in started:
                            return time.monotonic() - began_s
                await asyncio.sleep(0.1)


async def _play(deployment, plan):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    played = Round(deployment)
    async with asyncio.timeout(3 * _RECOVERY_S):
        await played.set_up()
    await played.strike(plan)
    await played.settle()
    evidence = await played.evidence()
    audit = auditor.Audit(evidence)
    waits_s = sorted(played.recoveries_s) or [0]
    print(f"{len(played.recoveries_s):7} faults")
    for name, figure in audit.figures.items():
        print(f"{figure:7} {name}")
    print(
        f"From a fault's end to a new run's call: median {waits_s[len(waits_s) // 2]:.1f} s, most {waits_s[-1]:.1f} s"
    )
    logs = [path for path in deployment.folder.glob("*.log") if "Traceback" in path.read_text()]
    crashes = [f"crash: {path.name} holds a traceback" for path in logs]
    return [*played.problems, *crashes, *audit.problems, *tampering.unnoticed(evidence)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if missing := [tool for tool in ("ip", "nft", "nsenter", "unshare", "setpriv") if not shutil.which(tool)]:
        parser.error(f"{', '.join(missing)} not found; install iproute2, nftables and util-linux")
    began_s, network = time.monotonic(), Network(HOSTS)
    folder = Path(tempfile.mkdtemp(prefix="spendbus-chaos-"))
    print(f"Seed {arguments.seed}. Logs and stores are in {folder}, and stay there if the round fails.", flush=True)
    deployment = Deployment(folder, network, arguments.seed)
    try:
        problems = asyncio.run(_play(deployment, faults.plan(arguments.seed, arguments.faults)))
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    finally:
        deployment.kill(*deployment.processes)
        network.close()
    print(*problems, f"{len(problems)} problems in {time.monotonic() - began_s:.0f} s", sep="\n")
    if not problems:
        print(f"The auditor objected to each of {len(tampering.SPOILERS)} spoiled copies of the evidence.")
        shutil.rmtree(folder)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
