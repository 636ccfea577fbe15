"""`spendbus demo`."""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from spendbus import operate
from spendbus.audit.replay import replay_bus
from spendbus.bus import embedded
from spendbus.cli.live import Display
from spendbus.cli.output import print_json, print_table, say
from spendbus.cli.run import Runtime, attend
from spendbus.cli.runs import print_timeline
from spendbus.ledger.timeline import timeline
from spendbus.operate import operator_bus
from spendbus.runner.job import Job
from spendbus.settings import run_settings
from spendbus.simulator import agents, calls, environment
from spendbus.simulator.provider import Provider


async def demo(*, runtime: Runtime = "claude", json: bool = False) -> int:
    """Watch a simulated agent climb the ladder. Needs no key and no network, and leaves nothing behind.

    Args:
        runtime: What runs the agent.
        json: Print the outcome, the replayed total and the bill as JSON.
    """
    say("The model provider is simulated, so nothing is charged. The runtime, the bus and the services are real.")
    say("An agent with three subagents gets a budget of $1.00. It saves its state when told to, but never stops.")
    team = agents.Team(subagents=3, subagent_calls=8, saves_at="critical", stops_after_saving=False)
    team.delay_s = 0.2 if sys.stderr.isatty() else 0.0
    display = Display()
    with tempfile.TemporaryDirectory(prefix="spendbus-demo-") as folder, Provider(team) as provider:
        home = Path(folder)
        # The runtime inherits this process's environment, so the user's keys and bus are taken out of it.
        kept = environment.without_accounts(os.environ)
        os.environ.clear()
        if runtime == "claude":
            simulated = environment.agent_environment(provider.url, home)
        else:
            simulated = environment.opencode_environment(environment.opencode_config(provider.url), home)
        os.environ.update(kept | simulated, SPENDBUS_HOME=folder)
        settings = replace(run_settings(budget_usd=1, on_notice=display.notice), origin="demo")
        try:
            outcome, _ = await attend(runtime, settings, Job(agents.PROMPT, calls.MODEL, home), display)
            async with operator_bus() as bus:
                replayed = await replay_bus(bus)
                _, events = await operate.look_up(bus, outcome.run_id)
        finally:
            embedded.stop(home)
    if json:
        totals = {"simulated": True, "replayed_usd": replayed.cost_usd, "bill_usd": provider.bill_usd}
        print_json(msgspec.to_builtins(outcome) | totals | {"problems": replayed.problems})
    else:
        print()
        print_timeline(outcome, timeline(events))
        print(f"\n{outcome.public_message} It saved: {outcome.saved_state}\n")
        rows = [
            (f"Replayed from {replayed.events} events", f"${replayed.cost_usd:.6f}"),
            (f"The simulated provider's bill, for {len(provider.calls)} calls", f"${provider.bill_usd:.6f}"),
        ]
        print_table(None, rows)
    if outcome.state == "interrupted":
        return 130
    return 0 if outcome.budget_exceeded and replayed.cost_usd == provider.bill_usd and not replayed.problems else 1
