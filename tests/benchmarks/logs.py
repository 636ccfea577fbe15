"""`spendbus report` beside ccusage, on generated transcripts."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from unittest import SkipTest

import psutil

from spendbus.simulator.environment import without_accounts
from tests.benchmarks.harness import Figure

VERSION = "20.0.24"
ROUNDS = 5
SIZES = (("2 MB", 2e6, None), ("500 MB", 500e6, 1.0), ("2 GB", 2e9, 1 / 1.5))
MODELS = ("claude-sonnet-4-6", "claude-opus-4-7", "claude-haiku-4-5-20251001")


def texts(draw, median_bytes, spread):
    """Source code, so that quotes and newlines are escaped as often as in a tool's result."""
    source = "".join(path.read_text() for path in sorted(Path(json.__file__).parent.glob("*.py"))) * 4
    sizes = [min(100_000, int(draw.lognormvariate(0, spread) * median_bytes)) for _ in range(2000)]
    return [json.dumps(source[(at := draw.randrange(40_000)) : at + size]) for size in sizes]


def write_session(folder, number, said, results):
    """A call is a line for each of its 1 to 3 blocks, then a tool's result, which the CLI writes twice."""
    draw = random.Random(number)
    session, model = f"{number:08x}-0000-4000-8000-000000000000", draw.choice(MODELS)
    at_s, lines = 1_780_000_000 + draw.randrange(90 * 86400), []

    def add(kind, body):
        lines.append(
            f'{{"parentUuid":"{session}","isSidechain":false,{body},"type":"{kind}","uuid":"{draw.getrandbits(144):x}",'
            f'"timestamp":"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%dT%H:%M:%S}.000Z","userType":"external",'
            f'"cwd":"/home/user/project","sessionId":"{session}","version":"2.1.170","gitBranch":"main"}}\n'
        )

    for turn in range(draw.randrange(10, 300)):
        at_s += draw.randrange(2, 40)
        name, write = f"{draw.getrandbits(96):x}", draw.randrange(3000)
        usage = (
            f'"input_tokens":3,"cache_creation_input_tokens":{write},"cache_read_input_tokens":{20_000 + 500 * turn},'
            f'"output_tokens":{draw.randrange(1, 900)},"service_tier":"standard",'
            f'"cache_creation":{{"ephemeral_1h_input_tokens":{write},"ephemeral_5m_input_tokens":0}}'
        )
        for _ in range(draw.randrange(1, 4)):
            add(
                "assistant",
                f'"message":{{"model":"{model}","id":"msg_{name}","type":"message","role":"assistant","content":'
                f'[{{"type":"text","text":{draw.choice(said)}}}],"usage":{{{usage}}}}},"requestId":"req_{name}"',
            )
        result = draw.choice(results)
        content = f'[{{"type":"tool_result","tool_use_id":"toolu_{name}","content":{result}}}]'
        add("user", f'"message":{{"role":"user","content":{content}}},"toolUseResult":{{"stdout":{result}}}')
    path = folder / "projects" / f"-project-{number % 20}" / f"{session}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.write_text("".join(lines)), len(lines)


def ccusage(folder):
    if found := shutil.which("ccusage"):
        return found
    if not shutil.which("npm"):
        raise SkipTest("neither ccusage nor npm is on PATH")
    subprocess.run(["npm", "install", "--prefix", folder, f"ccusage@{VERSION}"], check=True, capture_output=True)
    return folder / "node_modules/.bin/ccusage"


def timed(command, env):
    start_s = time.perf_counter()
    output = subprocess.run(command, env=env, check=True, capture_output=True).stdout
    return time.perf_counter() - start_s, json.loads(output)


def peak_mib(command, env):
    """Of all its processes together. Pages that they share count once where the system can tell."""
    process, peak = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            sizes = [each.memory_full_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(getattr(size, "pss", size.rss) for size in sizes))
        time.sleep(0.01)
    return peak / 2**20


def measure():
    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), random.Random(0)
        logs, said, results = folder / "claude", texts(draw, 300, 1.2), texts(draw, 1200, 1.5)
        env = without_accounts(os.environ) | {"HOME": name, "CLAUDE_CONFIG_DIR": str(logs)}
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{name}/bytecode"}
        ours = [sys.executable, "-m", "spendbus", "report", logs, "--json"]
        theirs = [ccusage(folder / "peer"), "claude", "daily", "--offline", "--json"]
        yield Figure("peer", subprocess.check_output([theirs[0], "--version"], env=env, text=True).strip())
        written = lines = sessions = 0
        for label, size, share in SIZES:
            while written < size:
                more_bytes, more_lines = write_session(logs, sessions, said, results)
                written, lines, sessions = written + more_bytes, lines + more_lines, sessions + 1
            difference = abs(timed(ours, env)[1]["cost_usd"] - timed(theirs, env)[1]["totals"]["totalCost"])
            rounds = [(timed(ours, env)[0], timed(theirs, env)[0]) for _ in range(ROUNDS)]
            our_s, their_s = map(median, zip(*rounds, strict=True))
            yield Figure(f"{label}: difference in cost", difference, "${:.6f}", 0.001)
            yield Figure(f"{label}: ccusage", their_s, "{:.2f} s")
            yield Figure(f"{label}: spendbus", our_s, "{:.2f} s", their_s * share if share else 0.4)
        their_mib = peak_mib(theirs, env)
        yield Figure("2 GB: ccusage's memory", their_mib, "{:.0f} MiB")
        yield Figure("2 GB: spendbus's memory", peak_mib(ours, env), "{:.0f} MiB", their_mib)
        yield Figure("mean line", written / lines, "{:,.0f} bytes")
