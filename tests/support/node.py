import subprocess
from pathlib import Path

from tests.support.tools import lacking, tool

FOLDER = Path(__file__).parents[1] / "js"


def start(*arguments):
    """Node, where it finds the packages of tests/js."""
    command = [tool("node", "install Node 20 or newer"), "--experimental-websocket", *map(str, arguments)]
    if not (FOLDER / "node_modules").is_dir():
        lacking("the npm packages are not installed; run `npm ci --prefix tests/js`")
    return subprocess.Popen(command, cwd=FOLDER, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
