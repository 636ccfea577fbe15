import pytest

from tests.infra.kubernetes import api_server
from tests.support import commands


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """What `spendbus init` writes."""
    folder = tmp_path_factory.mktemp("init") / "my $ecrets"
    for release in ("test-release", "spendbus"):  # The first is the name that `helm lint` uses.
        done = commands.spendbus("init", folder, "--release", release)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running
