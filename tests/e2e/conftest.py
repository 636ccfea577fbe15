import pytest

from tests.support.world import World


@pytest.fixture
def claude(tmp_path, home):
    with World(tmp_path) as world:
        yield world
        assert not world.processes()


@pytest.fixture(params=["claude"])
def world(request, tmp_path, home):
    """Each runtime in turn."""
    with World(tmp_path, request.param) as world:
        yield world
        assert not world.processes()
