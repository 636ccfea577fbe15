"""The agent's output as it works, above a spend bar. All of it goes to stderr."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NoReturn

import structlog
from rich.console import Console
from rich.live import Live
from rich.text import Text

from spendbus.cli.output import STYLES, inert
from spendbus.policy.ladder import LEVELS
from spendbus.runner.job import Activity
from spendbus.runner.meter import Meter
from spendbus_events.decisions import Notice
from spendbus_events.money import dollars

_BAR_CELLS = 30


def bar(spent: float, limit: float, style: str = "green") -> Text:
    full = min(_BAR_CELLS, int(_BAR_CELLS * spent / limit))
    return Text.assemble(("━" * full, style), ("─" * (_BAR_CELLS - full), "dim"))


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)

    @contextmanager
    def of(self, meter: Meter) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        structlog.configure(processors=[self._log])
        with Live(console=self._console, get_renderable=lambda: _spend(meter), transient=True, redirect_stdout=False):
            yield

    def _log(self, _: object, __: str, line: MutableMapping[str, Any]) -> NoReturn:
        """On a terminal the notices and the summary say what their log lines would."""
        if (event := line.pop("event")) not in ("run_completed", "COST BUDGET INACTIVE"):
            details = " ".join(f"{name}={value}" for name, value in line.items() if name != "run_id")
            self._console.print(Text(inert(f"{event} {details}"), "yellow"))
        raise structlog.DropEvent

    def activity(self, activity: Activity) -> None:
        if not self._console.is_terminal:
            return
        indent = "    " if activity.subagent else ""
        if activity.kind == "text" and not activity.subagent:
            self._console.print(Text(inert(activity.text, lines=True)))
        else:
            line = Text(f"{indent}{'· ' if activity.kind == 'tool' else ''}{inert(activity.text)}", "dim")
            self._console.print(line, no_wrap=True, overflow="ellipsis")

    def notice(self, notice: Notice) -> None:
        observed = "(observed) " if notice.observe else ""
        line = f"{dollars(notice.total_nano_usd)}  {observed}{inert(notice.text)}"
        self._console.print(Text(line, f"bold {STYLES[notice.level]}"), soft_wrap=not self._console.is_terminal)


def _spend(meter: Meter) -> Text:
    if not (snapshot := meter.snapshot):
        return Text("starting…", "dim")
    spent, budget = snapshot.total_nano_usd, meter.settings.limits.budget_nano_usd
    style = STYLES[LEVELS[min(len(snapshot.reached), len(LEVELS)) - 1]] if snapshot.reached else "green"
    figures = f" {dollars(spent)} of {dollars(budget)} ({100 * spent // budget}%)"
    unpriced = " + unpriced usage" if snapshot.unpriced else ""
    return Text.assemble(bar(spent, budget, style), figures, (unpriced, "magenta"), (f"  run {meter.run_id}", "dim"))
