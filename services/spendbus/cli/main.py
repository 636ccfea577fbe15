"""The `spendbus` command: its subcommands, and how errors become one line and an exit status."""

import os
import signal
import sys

from cyclopts import App, CycloptsError, Parameter

from spendbus.errors import SettingsError, SpendbusError, UnknownRun
from spendbus.version import __version__

# In the order that --help lists them.
_COMMANDS = {
    "demo": ("demo:demo", "Watch a simulated agent climb the ladder. Needs no key and no network."),
    "run": ("run:run", "Run an agent under a budget."),
    "runs": ("runs:runs", "List recent runs."),
    "show": ("runs:show", "Show a run: its spend, notices and ending."),
    "abort": ("runs:abort", "Stop a running agent now."),
    "budget": ("budget:app", "Manage budgets that many runs share."),
    "report": ("report:report", "Add up spend, from the bus or from other tools' logs."),
    "suggest": ("report:suggest", "Propose a budget from recent completed runs."),
    "import": ("importing:import_", "Turn other tools' logs, or an export, into events on the bus."),
    "export": ("audit:export", "Write every event and decision as CloudEvents, one a line."),
    "replay": ("audit:replay", "Fold the events again, and check every total and decision."),
    "watch": ("watch:watch", "Follow runs and shared budgets as they spend."),
    "dashboard": ("dashboard:dashboard", "Serve the live page, its API and metrics."),
    "status": ("bus:status", "Show the bus, and each service's health and lag."),
    "backup": ("backup:backup", "Copy all that the bus holds to a folder."),
    "restore": ("backup:restore", "Load a backup into an empty bus."),
    "stop": ("bus:stop", "Stop the embedded bus."),
    "init": ("init:init", "Write the keys, certificates and configuration for a deployment."),
    "serve": ("serve:serve", "Run a service against the bus at SPENDBUS_NATS_URL."),
    "provision": ("bus:provision", "Make the streams and consumers. Safe to repeat."),
}

app = App(
    name="spendbus",
    help="USD budgets for AI agents.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)
for order, (name, (target, summary)) in enumerate(_COMMANDS.items()):
    app.command(f"spendbus.cli.{target}", name=name, help=summary, sort_key=order)


def main() -> None:
    try:
        status = app(exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (CycloptsError, SettingsError, UnknownRun) as error:
        status = _complain(error, 2)
    except SpendbusError as error:
        status = _complain(error, 1)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # As in `spendbus export | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)


def _complain(error: Exception, status: int) -> int:
    from spendbus.cli.output import say

    say(f"spendbus: {' '.join(str(error).split())}")
    return status
