import pytest

from tests.support.tools import tool
from tests.support.world import World


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """OpenCode takes seconds to start, so most of its teams and its faults are left to `pytest -m slow`."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        wide = given.get("subagents") or given.get("background")
        if given.get("world") == "opencode" and (wide or item.path.name == "test_faults.py"):
            item.add_marker("slow")


def _world(runtime, tmp_path):
    if runtime == "opencode":
        tool("opencode", "install it with `npm install -g @opencode/cli`")
    with World(tmp_path, runtime) as world:
        yield world
        assert not world.processes()


@pytest.fixture
def claude(tmp_path, home):
    yield from _world("claude", tmp_path)


@pytest.fixture
def opencode(tmp_path, home):
    yield from _world("opencode", tmp_path)


@pytest.fixture(params=["claude", "opencode"])
def world(request, tmp_path, home):
    """Each runtime in turn."""
    yield from _world(request.param, tmp_path)
