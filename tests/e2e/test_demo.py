import os
import pty

from spendbus.simulator.agents import Team
from tests.support import commands


def test_the_demo_matches_its_bill_and_keeps_out_of_the_users_totals(world, empty_home):
    real = world.script(Team())
    shown = commands.spendbus_json("demo", "--runtime", world.runtime, env={"ANTHROPIC_BASE_URL": real.url})
    assert shown["simulated"] and shown["budget_exceeded"] and shown["saved_state"]
    assert shown["notices"] == ["info", "warning", "critical", "exhausted"]
    assert 1.15 <= shown["replayed_usd"] == shown["bill_usd"] < 1.18
    assert not real.calls and not empty_home.exists()


def test_a_terminal_shows_the_agent_and_a_spend_bar_but_no_escape_of_the_agents(claude):
    team = Team(saves_at="info", stops_after_saving=False, state="[bold]\x1b]0;title\x07", delay_s=0.1)
    claude.script(team)
    ours, theirs = pty.openpty()
    runner = claude.start("--budget", 0.2, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "120"})
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal:
        while b"continue with" not in screen:
            screen += terminal.read(4096)
        runner.communicate()
    assert b"I am saving my state" in screen and b" of $0.20 (" in screen
    assert b"[bold]\\x1b]0;title" in screen and b"\x1b]0;title" not in screen
