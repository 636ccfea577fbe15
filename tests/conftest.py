import os
import signal

import pytest

from spendbus.bus import embedded
from spendbus.simulator.environment import without_accounts
from tests.support.cluster import Cluster


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test sees the machine's keys, agent folders or bus."""
    kept = without_accounts(os.environ)
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of some hundred commands would compile the package anew.
    os.environ.clear()
    os.environ.update(kept, HOME=str(tmp_path_factory.mktemp("user")))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def _shared_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    yield home
    embedded.stop(home)


@pytest.fixture
def home(_shared_home, monkeypatch):
    """A SPENDBUS_HOME whose embedded bus other tests use too."""
    monkeypatch.setenv("SPENDBUS_HOME", str(_shared_home))
    return _shared_home


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    """A SPENDBUS_HOME of the test's own, with no bus started."""
    home = tmp_path / "home"
    monkeypatch.setenv("SPENDBUS_HOME", str(home))
    yield home
    embedded.stop(home)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A provisioned nats-server, with the ledger and the policy as separate processes. Commands run as the operator."""
    with Cluster(tmp_path / "cluster") as running:
        for name, value in running.environment("operator").items():
            monkeypatch.setenv(name, value)
        yield running


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
