import json
import os
import subprocess
import sys


def start(*arguments, env=None, **how):
    """The real command, as a process."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "spendbus", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes | how)


def finish(process, timeout_s=100):
    try:
        stdout, stderr = process.communicate(timeout=timeout_s)
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def spendbus(*arguments, env=None):
    return finish(start(*arguments, env=env))


def spendbus_json(*arguments, env=None, status=0):
    done = spendbus(*arguments, "--json", env=env)
    assert done.returncode == status, done.stderr + done.stdout
    return json.loads(done.stdout)
