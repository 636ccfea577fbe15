"""The demo, installed outside the checkout. It needs uv, git and a package index, so `.ci/run` runs it apart."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# Taken before the tests get a home of their own, so that uv keeps its cache and its index.
USERS_ENVIRONMENT = dict(os.environ)

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd, env=USERS_ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


def wheel(folder):
    run("uv", "build", "--out-dir", folder / "dist", cwd=CHECKOUT)
    [built] = (folder / "dist").glob("*.whl")
    return built.as_uri()


def git_url(_):
    return f"git+{CHECKOUT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=CHECKOUT).strip()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs(source, tmp_path):
    venv = tmp_path / "venv"
    run("uv", "venv", "--python", sys.executable, venv, cwd=tmp_path)
    run("uv", "pip", "install", "--python", venv, f"spendbus[embedded] @ {source(tmp_path)}", cwd=tmp_path)

    bare = {"HOME": str(tmp_path), "PATH": os.defpath}
    demo = json.loads(run(venv / "bin" / "spendbus", "demo", "--json", cwd=tmp_path, env=bare))

    assert (demo["state"], demo["reason"], demo["problems"]) == ("failed", "budget_exceeded", [])
    assert demo["replayed_usd"] == demo["bill_usd"] >= 1.15
    assert demo["saved_state"]
