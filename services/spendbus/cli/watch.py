"""`spendbus watch`."""

import asyncio
import json
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated

import msgspec
from cyclopts import Parameter
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from spendbus.bus import locate
from spendbus.cli.arguments import Pairs
from spendbus.cli.output import STYLES, inert, say
from spendbus.errors import BusError, SettingsError
from spendbus.follow import Follower, Interest
from spendbus.policy.ladder import LEVELS
from spendbus.settings import Site, parse_labels
from spendbus.tasks import until_first_ends
from spendbus_events import subjects
from spendbus_events.budgets import THREAD
from spendbus_events.decisions import Decision, NoticeIssued
from spendbus_events.envelope import Envelope
from spendbus_events.limits import Limits
from spendbus_events.money import dollars
from spendbus_events.snapshots import Snapshot, SnapshotTaken

_RETRY_S = 0.25
_FRAME_S = 0.2
_BAR_CELLS = 10
_DECISIONS_SHOWN = 4


async def watch(
    *,
    run: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    label: Pairs = None,
    budget: str | None = None,
    json: bool = False,
) -> None:
    """Follow runs and shared budgets as they spend, until Ctrl-C. It needs only a dashboard's credentials.

    Args:
        run: Only this run. May be repeated.
        label: Only runs with this label. May be repeated.
        budget: Only this shared budget, and the runs that it matches.
        json: Print one CloudEvent a line: the current state, and then each change.
    """
    for run_id in run or ():
        if not subjects.is_run_id(run_id):
            raise SettingsError(f"--run takes a run's id, not {run_id!r}; `spendbus runs` lists them")
    interest = Interest(frozenset(run or ()), parse_labels("--label", label or []), budget)
    if json or not sys.stdout.isatty():
        await _keep_following(Follower(interest, _print_event if json else _print_line), say)
    else:
        screen = _Screen(interest)
        await until_first_ends(_keep_following(screen.follower, screen.set_status), screen.draw())


async def _keep_following(follower: Follower, tell: Callable[[str], None]) -> None:
    """A bus that fails before the first answer is an error; later it is waited for."""
    site, status = Site.from_environment(), ""

    def set_status(new: str) -> None:
        nonlocal status
        if new != status:
            tell(status := new)

    while True:
        try:
            async with await locate.connect(site, "dashboard") as bus:
                await follower.follow(bus, lambda: set_status("Watching. Ctrl-C ends it."))
        except BusError:
            if not (status or follower.answered):
                raise
        set_status("The bus does not answer. Trying again.")
        await asyncio.sleep(_RETRY_S)


def _print_event(event: Envelope) -> None:
    # As ASCII, since JSON may otherwise hold control characters that a terminal obeys.
    print(json.dumps(msgspec.to_builtins(event), separators=(",", ":")), flush=True)


def _print_line(event: Envelope) -> None:
    if isinstance(event, Decision):
        print(_decision(event).plain, flush=True)
    elif isinstance(event, SnapshotTaken):
        run = event.data
        print(inert(f"{_clock(event)} {run.run_id} {run.state} {_cost(run)} {_about(run)}"), flush=True)


def _clock(event: Envelope) -> str:
    return f"{event.time.astimezone():%H:%M:%S}"


def _cost(run: Snapshot) -> str:
    return dollars(run.total_nano_usd) + ("+" if run.incomplete or run.unpriced_models else "")


def _about(run: Snapshot) -> str:
    labels = [f"{key}={value}" for key, value in run.start.labels.items()] if run.start else []
    return " ".join([*labels, *sorted({entry.usage.model for entry in run.entries.values()})])


def _decision(event: Decision) -> Text:
    what = event.data.level if isinstance(event, NoticeIssued) else f"abort: {event.data.reason}"
    figures = f"{dollars(event.data.total_nano_usd)} of {dollars(event.data.limit_nano_usd)}"
    copy = f" {event.data.budget.scope.value or ''}".rstrip() if event.data.budget else ""
    observed = " (observed)" if event.data.observe else ""
    return Text(inert(f"{_clock(event)} {event.subject}{copy} {what} at {figures}{observed}"), STYLES.get(what, "red"))


def _row(name: str, state: str, cost: str, spent_nano_usd: int, limits: Limits, about: str) -> list[Text]:
    reached = [level for level, step in zip(LEVELS, limits.steps_nano_usd, strict=False) if spent_nano_usd >= step]
    style, budget = STYLES[reached[-1]] if reached else "green", limits.budget_nano_usd
    full = min(_BAR_CELLS, _BAR_CELLS * spent_nano_usd // budget)
    return [
        Text(inert(name)),
        Text(state, STYLES.get(state, "")),
        Text.assemble(("━" * full, style), ("─" * (_BAR_CELLS - full), "dim"), f" {100 * spent_nano_usd // budget:3}%"),
        Text(f"{cost} of {dollars(budget)}"),
        Text(inert(about), "dim"),
    ]


class _Screen:
    def __init__(self, interest: Interest) -> None:
        self.follower = Follower(interest, self._note)
        self._status = "Connecting."
        self._decisions: deque[Text] = deque(maxlen=_DECISIONS_SHOWN)

    def set_status(self, status: str) -> None:
        self._status = status

    def _note(self, event: Envelope) -> None:
        if isinstance(event, Decision):
            self._decisions.append(_decision(event))

    async def draw(self) -> None:
        with Live(console=(console := Console()), screen=True, auto_refresh=False) as live:
            while True:
                live.update(self._frame(max(2, console.height - _DECISIONS_SHOWN - 5)), refresh=True)
                await asyncio.sleep(_FRAME_S)

    def _frame(self, room: int) -> Group:
        budgets = self._budget_rows()
        runs = sorted(
            self.follower.running.values(), key=lambda run: -run.total_nano_usd / _limits(run).budget_nano_usd
        )
        heading = Text.assemble((f"{len(runs):,} running", "bold"), f"  {self._status}")
        runs += sorted(self.follower.ended.values(), key=lambda run: run.updated_at, reverse=True)
        rows = budgets[: room // 2]
        rows += [
            _row(run.run_id, run.state, _cost(run), run.total_nano_usd, _limits(run), _about(run))
            for run in runs[: room - len(rows)]
        ]
        if not rows:
            return Group(heading, "", Text("Nothing yet. Start an agent with `spendbus run`.", "dim"))
        table = Table(box=None, pad_edge=False, expand=True)
        for name in ("run or budget", "state", "", "spent"):
            table.add_column(name, no_wrap=True, max_width=32)
        table.add_column("labels and models", no_wrap=True, ratio=1)
        for row in rows:
            table.add_row(*row)
        hidden = len(budgets) + len(runs) - len(rows)
        return Group(heading, "", table, Text(f"and {hidden:,} more" if hidden else "", "dim"), *self._decisions)

    def _budget_rows(self) -> list[list[Text]]:
        """The pools of the present windows, the nearest to its limit first."""
        budgets, now_s = self.follower.budgets, time.time()
        found: list[tuple[str, int, Limits, str]] = []
        for event in self.follower.pools.values():
            pool, scope, budget = event.data, event.data.scope, budgets.get(event.subject)
            current = budget.data.scope.generation == scope.generation if budget else scope.name == THREAD
            if current and pool.limits and (scope.end_s is None or scope.end_s > now_s):
                found.append((scope.name, pool.spent_nano_usd, pool.limits, scope.value or ""))
        unused = budgets.keys() - {name for name, *_ in found}
        found += [(name, 0, budgets[name].data.definition.limits, "") for name in sorted(unused)]
        found.sort(key=lambda each: -each[1] / each[2].budget_nano_usd)
        paused = {name for name, budget in budgets.items() if budget.data.definition.paused}
        return [
            _row(name, "paused" if name in paused else "budget", dollars(spent), spent, limits, value)
            for name, spent, limits, value in found
        ]


def _limits(run: Snapshot) -> Limits:
    return run.start.limits if run.start else Limits()
