import os
import shutil

import pytest

from tests.support.world import World


def _world(runtime, tmp_path):
    if runtime == "opencode" and not shutil.which("opencode"):
        reason = "OpenCode is not on PATH; install it with `npm install -g @opencode/cli`"
        pytest.fail(reason) if os.environ.get("REQUIRE_TOOLS") else pytest.skip(reason)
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
