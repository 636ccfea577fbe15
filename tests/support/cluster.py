import json
import socket
import subprocess

from spendbus.bus import accounts, server, streams
from spendbus.bus.connection import Address, Bus
from tests.support import commands
from tests.support.waiting import until


class Cluster:
    """One nats-server with the real accounts, and services that can be killed one by one."""

    def __init__(self, folder, services=streams.SERVICES):
        folder.mkdir(parents=True)
        self.folder = folder
        self.port = server.free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.processes = {}
        self._services = services
        while (websocket_port := server.free_port()) == self.port:
            pass
        websocket = f"127.0.0.1:{websocket_port}"
        self.websocket_url = f"ws://{websocket}"
        config = accounts.server_config(accounts.public_keys(folder), folder, f"127.0.0.1:{self.port}", websocket)
        # No role may purge a stream, so tests that need to have a user of their own.
        (folder / "admin").mkdir()
        config["accounts"]["SPENDBUS"]["users"].append({"nkey": accounts.public_keys(folder / "admin")["operator"]})
        (folder / "admin/operator.nk").rename(self.creds("admin"))
        (folder / "nats.conf").write_text(json.dumps(config, indent=1))

    def __enter__(self):
        try:
            self.start("nats")
            provisioned = commands.spendbus("provision", env=self.environment("operator"))
            assert provisioned.returncode == 0, provisioned.stderr
            self.start(*self._services)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill(*self.processes)

    def creds(self, role):
        return accounts.creds_path(self.folder, role)

    def environment(self, role):
        return {
            "SPENDBUS_HOME": str(self.folder / "home"),
            "SPENDBUS_NATS_URL": self.url,
            "SPENDBUS_NATS_CREDS": str(self.creds(role)),
        }

    async def connect(self, role):
        return await Bus.connect(Address(self.url, self.creds(role)))

    def start(self, *names, env=None):
        """`nats`, a service, or a further replica such as `ledger-2`. Returns when they are up."""
        for name in names:
            with self._log(name).open("w") as log:
                if name == "nats":
                    command = [server.find_binary(), "--config", self.folder / "nats.conf"]
                    self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)
                    until(self._listening)
                else:
                    environment = self.environment("service") | (env or {})
                    service = name.partition("-")[0]
                    self.processes[name] = commands.start("serve", service, env=environment, stdout=log, stderr=log)
        for name in set(names) - {"nats"}:
            until(lambda name=name: "serving" in self._log(name).read_text())

    def kill(self, *names):
        for name in names:
            process = self.processes.pop(name)
            process.kill()
            process.wait()

    def _log(self, name):
        return self.folder / f"{name}.log"

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
