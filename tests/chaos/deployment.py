"""Three servers, two hosts with a ledger and a policy each, and three hosts of runners."""

import asyncio
import json
import os
import random
import subprocess
import sys
from collections import Counter

from spendbus.bus import accounts, server, streams
from spendbus.bus.connection import Address, Bus
from spendbus.errors import BusError

SERVERS = ("nats1", "nats2", "nats3")
SERVICES = ("ledger-1", "policy-1", "ledger-2", "policy-2")
WORKERS = ("worker1", "worker2", "worker3")
HOSTS = (*SERVERS, "services1", "services2", *WORKERS)
LEASE_S = 3
LOST_AFTER_S = 12


class Deployment:
    def __init__(self, folder, network, seed):
        self.folder = folder
        self.network = network
        self.processes = {}
        self.problems = []
        self.killed = {}
        """For each killed worker's journal, whether its disk went too."""
        self.url = ",".join(f"nats://{network.addresses[name]}:4222" for name in SERVERS)
        self._seed = seed
        self._lives = Counter()
        self._disks = Counter()
        self._binary = server.find_binary()
        keys = accounts.public_keys(folder)
        for name in SERVERS:
            address = network.addresses[name]
            routes = [f"nats://{network.addresses[other]}:6222" for other in SERVERS if other != name]
            config = accounts.server_config(keys, folder / name, f"{address}:4222")
            config |= {"server_name": name, "cluster": {"name": "chaos", "listen": f"{address}:6222", "routes": routes}}
            (folder / f"{name}.conf").write_text(json.dumps(config, indent=1))

    def creds(self, role):
        return accounts.creds_path(self.folder, role)

    def environment(self, role, home="home"):
        return {
            "SPENDBUS_HOME": str(self.folder / home),
            "SPENDBUS_NATS_URL": self.url,
            "SPENDBUS_NATS_CREDS": str(self.creds(role)),
            "SPENDBUS_LEASE_S": str(LEASE_S),
            "SPENDBUS_LOST_AFTER_S": str(LOST_AFTER_S),
        }

    def start(self, *names):
        for name in names:
            self._lives[name] += 1
            host, environment = name, {}
            if name in SERVERS:
                command = [self._binary, "--config", self.folder / f"{name}.conf"]
            elif name in SERVICES:
                service, _, number = name.partition("-")
                host, environment = f"services{number}", self.environment("service")
                command = [sys.executable, "-m", "spendbus", "serve", service]
            else:
                environment = self.environment("runner", f"{name}-disk{self._disks[name]}")
                command = [sys.executable, "-m", "tests.chaos.worker", self.folder, self._life(name), str(self._seed)]
            with (self.folder / f"{name}.log").open("a") as log:
                self.processes[name] = subprocess.Popen(
                    [*self.network.on(host), *command],
                    env=os.environ | environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def kill(self, *names, with_disk=False):
        for name in names:
            self.processes[name].kill()
        for name in names:
            self.processes.pop(name).wait()
            if name in WORKERS:
                self.killed[self._life(name)] = with_disk
                self._disks[name] += with_disk

    def revive(self):
        """Nothing should exit unasked, whatever happens to the bus."""
        for name, process in list(self.processes.items()):
            if process.poll() is not None:
                self.problems.append(f"crash: {name} exited by itself with status {process.returncode}")
                self.kill(name)
                self.start(name)

    async def connect(self):
        return await Bus.connect(Address(self.url, self.creds("operator")))

    async def leader(self, stream=streams.EVENTS):
        async with asyncio.timeout(60):
            while True:
                try:
                    async with await self.connect() as bus:
                        info = json.loads(await bus.ask(f"$JS.API.STREAM.INFO.{stream}", timeout_s=0.5))
                    if leader := info.get("cluster", {}).get("leader"):
                        return leader
                except BusError:
                    pass
                await asyncio.sleep(random.uniform(0.1, 0.3))

    def _life(self, name):
        return f"{name}.{self._lives[name]}"
