import os
import shutil

import pytest


def lacking(reason):
    """Skip the test, or fail it where CI has promised every tool."""
    pytest.fail(reason) if os.environ.get("REQUIRE_TOOLS") else pytest.skip(reason)


def tool(name, how_to_get):
    return shutil.which(name) or lacking(f"{name} is not on PATH; {how_to_get}")
