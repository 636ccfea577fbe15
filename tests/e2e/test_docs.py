"""The docs' examples, as they are written, against the simulated provider.

test_topics.py runs the subscribers, and tests/infra the deployments.
"""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import spendbus
from spendbus.prices import Prices
from spendbus.simulator.agents import busywork
from spendbus.simulator.calls import MODEL, Reply
from spendbus_events import codec
from spendbus_events.usage import Tokens
from tests.support.commands import spendbus_json

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found
    return found


def enter(world, monkeypatch):
    """The agent's surroundings become the user's own."""
    provider = world.script(lambda _: Reply("Done."))
    for name, value in (world.env | {"ANTHROPIC_MODEL": MODEL}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (work := world.home.parent / "work").mkdir()
    monkeypatch.chdir(work)
    return provider


async def run_python(code, **names):
    result = eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {"spendbus": spendbus, **names})
    if inspect.iscoroutine(result):
        await result


def run_commands(page, *, but=()):
    for line in "".join(examples(page, "sh")).splitlines():
        if line.startswith("spendbus ") and not any(word in line for word in but):
            done = subprocess.run(line, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, (line, done.stderr)


async def test_the_commands(claude, empty_home, monkeypatch):
    provider = enter(claude, monkeypatch)
    run_commands("README.md")
    run_commands("docs/budgets.md")
    await run_python(*examples("docs/budgets.md", "python"))
    assert spendbus_json("budget", "show", "each", "--for", "alice")["spent_usd"] == 0.03
    subprocess.run("spendbus export > export.jsonl", shell=True, check=True)
    run_commands("docs/audit.md")
    Path("prices.toml").write_text(*examples("docs/configuration.md", "toml"))
    Path("ci-logs").symlink_to(claude.home / ".claude/projects")
    run_commands("docs/logs.md", but=["opencode"])
    assert spendbus_json("report")["cost_usd"] == provider.bill_usd == 0.06


async def test_the_library_on_claude_and_a_loop_of_ones_own(claude, monkeypatch, capsys):
    provider = enter(claude, monkeypatch)

    async def create(**body):
        async with httpx.AsyncClient(trust_env=False) as http:
            return SimpleNamespace(**(await http.post(f"{provider.url}/v1/messages", json=body)).json())

    client = SimpleNamespace(messages=SimpleNamespace(create=create))
    for code in [code for code in examples("docs/library.md", "python") if "opencode" not in code]:
        await run_python(code, options=claude.options(), client=client, model=MODEL, task="Fix the tests")
        assert capsys.readouterr().out.endswith("0.03\n")
    assert provider.bill_usd == 0.09


async def test_the_readmes_program_is_stopped(claude, monkeypatch, capsys):
    enter(claude, monkeypatch)

    provider = claude.script(lambda request: Reply(tools=[busywork(request)]))
    await run_python(*examples("README.md", "python"), options=claude.options())
    assert capsys.readouterr().out.split()[0] == str(provider.bill_usd)


async def test_the_library_on_opencode(opencode, monkeypatch, capsys):
    enter(opencode, monkeypatch)
    await run_python(*(code for code in examples("docs/library.md", "python") if "opencode" in code))
    assert capsys.readouterr().out == "Done. 0.03\n"
    run_commands("docs/logs.md", but=["claude", "ci-logs"])


def test_the_event_and_the_prices_file(tmp_path):
    [event] = examples("docs/events.md", "json")
    usage = codec.decode(event.encode()).data
    (path := tmp_path / "prices.toml").write_text(*examples("docs/configuration.md", "toml"))
    prices = Prices.load(path)
    assert prices.cost("acme-large", usage.tokens).nano_usd == usage.cost_nano_usd
    assert prices.cost("our-gateway-sonnet", Tokens(input=1000)).nano_usd == 2_700_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
