"""`spendbus demo`."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import structlog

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
from spendbus.settings import Site, run_settings
from spendbus.simulator import agents, calls, environment
from spendbus.simulator.provider import Provider
from spendbus.tasks import until_first_ends


async def demo(*, runtime: Runtime = "claude", dashboard: bool = False, json: bool = False) -> int:
    """Watch a simulated agent climb the ladder. Needs no key and no network, and leaves nothing behind.

    Args:
        runtime: What runs the agent.
        dashboard: Serve the dashboard instead, filled by a simulated fleet, until Ctrl-C.
        json: Print the outcome, the replayed total and the bill as JSON.
    """
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    if dashboard:
        return await _dashboard()
    say("The model provider is simulated, so nothing is charged. The runtime, the bus and the services are real.")
    say("An agent with three subagents gets a budget of $1.00. It saves its state when told to, but never stops.")
    team = agents.Team(subagents=3, subagent_calls=8, saves_at="critical", stops_after_saving=False)
    team.delay_s = 0.2 if sys.stderr.isatty() else 0.0
    display = Display()
    with _apart() as home, Provider(team) as provider:
        if runtime == "claude":
            os.environ.update(environment.agent_environment(provider.url, home))
        else:
            os.environ.update(environment.opencode_environment(environment.opencode_config(provider.url), home))
        settings = replace(run_settings(budget_usd=1, on_notice=display.notice), origin="demo")
        outcome, _ = await attend(runtime, settings, Job(agents.PROMPT, calls.MODEL, home), display)
        async with operator_bus() as bus:
            replayed = await replay_bus(bus)
            _, events = await operate.look_up(bus, outcome.run_id)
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


async def _dashboard() -> int:
    from spendbus import serve
    from spendbus.cli.dashboard import show
    from spendbus.simulator import fleet

    say("This fleet is simulated, so nothing is charged. The bus and the budgets are real. Ctrl-C ends it.")
    with _apart():
        page = show(Site.from_environment(), "127.0.0.1", 0, serve.on_termination(), browser=True)
        await until_first_ends(page, fleet.run())
    return 0


@contextmanager
def _apart() -> Iterator[Path]:
    """A home and a bus for the demo alone. A runtime inherits this process's environment, less the user's keys."""
    with tempfile.TemporaryDirectory(prefix="spendbus-demo-") as folder:
        kept = environment.without_accounts(os.environ)
        os.environ.clear()
        os.environ.update(kept, SPENDBUS_HOME=folder)
        try:
            yield Path(folder)
        finally:
            embedded.stop(Path(folder))
