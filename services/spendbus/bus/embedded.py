"""Embedded mode as a command sees it: find the bus under SPENDBUS_HOME, or start it."""

import fcntl
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from spendbus.errors import BusError, SettingsError
from spendbus.version import VERSION

_START_TIMEOUT_S = 120
# The host outlives the command, and has no use for a provider's key.
_PASSED_ON = ("PATH", "HOME", "TMPDIR", "LANG", "PYTHONPATH", "SPENDBUS_IDLE_EXIT_S", "SPENDBUS_LEASE_S")


class Endpoint(msgspec.Struct):
    url: str
    pid: int
    version: tuple[int, ...]
    websocket_url: str | None = None


class Folder:
    """The embedded bus's files. Its host holds the lock on `host.lock` for as long as it lives."""

    def __init__(self, home: Path) -> None:
        self.path = home / "bus"
        self.endpoint = self.path / "endpoint.json"
        self.host_lock = self.path / "host.lock"
        self.log = self.path / "bus.log"

    def last_endpoint(self) -> Endpoint | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self.endpoint.read_bytes(), type=Endpoint)
        return None


def ensure(home: Path) -> Endpoint:
    """The running bus, started if there is none and replaced if it is an older release's."""
    folder = Folder(home)
    with _turn(folder):
        endpoint = _running(folder)
        if endpoint is None or endpoint.version < VERSION:
            _stop(folder, endpoint)
            endpoint = _start(folder)
        folder.endpoint.touch()  # The host reads this as a sign of use.
        return endpoint


def find(home: Path) -> Endpoint | None:
    with _turn(folder := Folder(home)):
        return _running(folder)


def stop(home: Path) -> bool:
    """Whether there was a bus to stop. It has ended, server and all, when this returns."""
    with _turn(folder := Folder(home)):
        endpoint = _running(folder)
        _stop(folder, endpoint)
        return endpoint is not None


@contextmanager
def _turn(folder: Folder) -> Iterator[None]:
    try:
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder.path / "start.lock").open("a")
    except OSError as error:
        raise SettingsError(f"SPENDBUS_HOME must be a folder that you can write to: {error}") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _running(folder: Folder) -> Endpoint | None:
    with folder.host_lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return folder.last_endpoint()
    return None


def _stop(folder: Folder, endpoint: Endpoint | None) -> None:
    if endpoint:
        with suppress(ProcessLookupError):
            os.kill(endpoint.pid, signal.SIGTERM)
        with folder.host_lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)


def _start(folder: Folder) -> Endpoint:
    environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    command = [sys.executable, "-P", "-m", "spendbus.host", str(folder.path.parent)]
    with (
        folder.log.open("w") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment, cwd="/"
        ) as host,
    ):
        assert host.stdout
        answered, *_ = select.select([host.stdout], [], [], _START_TIMEOUT_S)
        report = host.stdout.readline().decode().strip() if answered else ""
    if report == "ready" and (endpoint := folder.last_endpoint()):
        return endpoint
    raise BusError(report or f"the embedded bus did not start; see {folder.log}")
