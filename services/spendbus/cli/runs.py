"""`spendbus runs`, `show` and `abort`."""

import asyncio
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter, validators

from spendbus import operate
from spendbus.audit.spend import Selection
from spendbus.bus.lag import catch_up
from spendbus.cli.arguments import Pairs
from spendbus.cli.output import STYLES, cost_of, inert, print_json, print_table, say, usd
from spendbus.errors import SpendbusError
from spendbus.ledger import store
from spendbus.ledger.timeline import Step, timeline
from spendbus.operate import operator_bus
from spendbus.outcome import Outcome
from spendbus.settings import parse_labels
from spendbus_events.snapshots import RunState, Snapshot

_ABORT_WAIT_S = 10
_LIST_WAIT_S = 0.5
_SPEND_ROWS = 12


async def runs(
    *,
    limit: Annotated[int, Parameter(validator=validators.Number(gt=0))] = 50,
    label: Pairs = None,
    state: RunState | None = None,
    json: bool = False,
) -> None:
    """List recent runs.

    Args:
        limit: How many to list. Default: 50.
        label: Only runs with this label. May be repeated.
        state: Only runs in this state.
        json: Print a JSON list.
    """
    selection = Selection(labels=parse_labels("--label", label or []))

    def wanted(run: Snapshot) -> bool:
        return state in (None, run.state) and selection.touches(run)

    async with operator_bus() as bus:
        await catch_up(bus, _LIST_WAIT_S)  # This very command may have delivered a dead runner's outbox.
        outcomes = await operate.recent(bus, limit, wanted)
    if json:
        print_json(outcomes)
    elif outcomes:
        header = ("RUN", "STARTED", "STATE", "REASON", "COST", "BUDGET", "LABELS")
        print_table(header, map(_row, outcomes), right=(4, 5))
    else:
        say("No run matches." if selection.labels or state else 'No runs yet. Start one with: spendbus run "your task"')


async def show(run: str, /, *, json: bool = False) -> None:
    """Show a run: its spend, notices and ending.

    Args:
        run: The run's id.
        json: Print the outcome and the timeline as JSON.
    """
    async with operator_bus() as bus:
        outcome, events = await operate.look_up(bus, run)
    steps = timeline(events)
    if json:
        return print_json(msgspec.to_builtins(outcome) | {"timeline": steps})
    print_table(None, _facts(outcome))
    print()
    if steps:
        print_timeline(outcome, steps)
    else:
        print("Its events are past the retention, so there is no timeline.")
    if outcome.saved_state is not None:
        print(f"\nSaved state:\n{inert(outcome.saved_state, lines=True)}")
    return None


async def abort(run: str, /, *, json: bool = False) -> None:
    """Stop a running agent now, calls in flight included.

    Args:
        run: The run's id.
        json: Print the outcome as JSON.
    """
    async with operator_bus() as bus:
        outcome, _ = await operate.look_up(bus, run)
        if outcome.state != "running" and outcome.reason != "runner_lost":
            raise SpendbusError(f"run {run} has already ended: {outcome.state}")
        await operate.request_abort(bus, run, operate.whoami())
        deadline_s = time.monotonic() + _ABORT_WAIT_S
        while not ((snapshot := (await store.snapshots(bus, [run]))[0]) and snapshot.state != "running"):
            if time.monotonic() > deadline_s:
                raise SpendbusError(f"the abort is stored, but run {run} has not ended yet; see `spendbus status`")
            await asyncio.sleep(0.05)
        outcome, _ = await operate.look_up(bus, run)
    if json:
        print_json(outcome)
    else:
        say(f"Run {run} is {outcome.state}, at {cost_of(outcome)}.")


def print_timeline(outcome: Outcome, steps: list[Step]) -> None:
    from rich.text import Text

    from spendbus.cli.live import bar

    # Of the steps that only spend, a few are enough to show the slope.
    every = 1 + sum(step.kind == "spend" for step in steps) // _SPEND_ROWS
    rows: list[Any] = []
    for kind, group in groupby(steps, key=lambda step: step.kind):
        alike = list(group)
        shown = alike[every - 1 : -1 : every] if kind == "spend" else alike[-1:] if kind == "delivered" else alike
        for step in shown:
            what = f"{kind} {step.detail}" if kind != "spend" else ""
            what += f", and {len(alike) - 1} more" if kind == "delivered" and len(alike) > 1 else ""
            style = "red" if kind == "abort" else STYLES.get(step.detail.partition(" /")[0], "")
            since = f"+{(step.time - outcome.started_at).total_seconds():.1f}s"
            spent = bar(step.cost_usd, outcome.budget_usd or 1, style or "green")
            rows.append((since, usd(step.cost_usd), spent, Text(inert(what), style)))
    print_table(("TIME", "SPENT", "", ""), rows, right=(0, 1))


def _row(outcome: Outcome) -> tuple[str, ...]:
    started = f"{outcome.started_at.astimezone():%Y-%m-%d %H:%M}"
    budget = usd(outcome.budget_usd) if outcome.budget_usd else ""
    return (outcome.run_id, started, outcome.state, outcome.reason or "", cost_of(outcome), budget, _labels(outcome))


def _facts(outcome: Outcome) -> Iterator[tuple[str, str]]:
    tokens = msgspec.structs.asdict(outcome.tokens)
    facts = {
        "run": outcome.run_id,
        "state": outcome.state,
        "reason": outcome.reason,
        "error": outcome.error,
        "cost": cost_of(outcome) + (f" of {usd(outcome.budget_usd)}" if outcome.budget_usd else ""),
        "incomplete": outcome.incomplete and "usage was cut off, so the bill may be higher",
        "unpriced": ", ".join(outcome.unpriced_models),
        "tokens": ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in tokens.items()),
        "started": f"{outcome.started_at.astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "session": outcome.session_id,
        "labels": _labels(outcome),
    }
    return ((name, value) for name, value in facts.items() if isinstance(value, str) and value)


def _labels(outcome: Outcome) -> str:
    return " ".join(f"{key}={value}" for key, value in outcome.labels.items())
