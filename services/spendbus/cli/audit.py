"""`spendbus export` and `replay`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from spendbus.audit.checks import Problem
from spendbus.audit.export import export as export_record
from spendbus.audit.record import Progress, silently
from spendbus.audit.replay import Replay, replay_bus, replay_file
from spendbus.audit.what_if import WhatIf
from spendbus.cli.output import print_json, print_table, say, usd
from spendbus.cli.selection import Filters
from spendbus.errors import SettingsError
from spendbus.operate import operator_bus
from spendbus_events.money import MAX_USD, to_nano_usd

_MOST_ROWS = 200


async def export(*, filters: Filters = Filters(), json: bool = False) -> None:  # noqa: B008
    """Write every budget change, event and decision to stdout as CloudEvents, one a line. Saved state is left out.

    With a filter it writes the whole runs that the filter touches, and no shared budgets.

    Args:
        json: Changes nothing: the output is always JSON lines.
    """
    selection = filters.selection
    async with operator_bus() as bus:
        with _progress("Exporting", shown=not sys.stdout.isatty()) as progress:
            still = await export_record(bus, sys.stdout.buffer.write, selection, progress)
    if not still:
        say("Shared budgets kept changing during the export, so its replay may miss their newest decisions.")


async def replay(
    file: Path | None = None, /, *, budget: float | None = None, rebuild: bool = False, json: bool = False
) -> int:
    """Fold the events again, and check every total and decision. The exit status is 1 if there is a problem.

    Args:
        file: An export to check, with no server, or - for stdin. Default: the bus.
        budget: Also show what a budget of this many dollars for each run would have done.
        rebuild: Make the snapshots and pools that differ from the events anew.
        json: Print the result as JSON.
    """
    if budget is not None and not (0 < budget <= MAX_USD and to_nano_usd(budget)):
        raise SettingsError(f"--budget must be above 0 and at most {MAX_USD:,} dollars, not {budget:g}")
    trial_nano_usd = to_nano_usd(budget) if budget else None
    if file and rebuild:
        raise SettingsError("--rebuild mends the bus from its own events; leave out the file")
    with _progress("Replaying") as progress:
        if file:
            result = replay_file(Path("/dev/stdin") if str(file) == "-" else file, trial_nano_usd, progress)
        else:
            async with operator_bus() as bus:
                result = await replay_bus(bus, trial_nano_usd, progress, mend=rebuild)
    if json:
        print_json(result)
    else:
        _print_replay(result, "the export" if file else "the bus")
    return 1 if result.problems else 0


def _print_replay(result: Replay, source: str) -> None:
    if result.what_if:
        _print_what_if(result.what_if)
    if result.problems:
        _print_some(("PROBLEM", "BUDGET", "RUN", "SEQ", "DETAIL"), list(map(_problem_row, result.problems)), (3,))
    if result.rebuilt:
        print(f"Rebuilt {result.rebuilt.snapshots:,} snapshots and {result.rebuilt.pools:,} pools.")
    if result.expired_runs:
        print(f"{result.expired_runs:,} runs are past the retention: counted from their snapshots, and not checked.")
    set_aside = f", {result.set_aside:,} set aside" if result.set_aside else ""
    counts = f"{result.events:,} events{set_aside}, {result.runs:,} runs, ${result.cost_usd:,.6f}"
    print(f"{counts}: {len(result.problems) or 'no'} problems in {source}")


def _problem_row(problem: Problem) -> tuple[str, ...]:
    budget, start_s = problem.budget or "", problem.window_start_s
    if start_s and 0 < start_s < 2**37:  # An altered export may hold any number.
        budget += f" from {datetime.fromtimestamp(start_s, UTC):%Y-%m-%d %H:%M} UTC"
    return (problem.kind, budget, problem.run_id or "", str(problem.seq or ""), problem.detail)


def _print_what_if(trial: WhatIf) -> None:
    rows: list[tuple[str, ...]] = []
    for row in trial.rows:
        fate = "stopped" if row.stopped else "warned" if row.notices else "finished"
        saved = usd(row.saved_usd) if row.stopped else ""
        rows.append((row.run_id, row.state, usd(row.cost_usd), fate, " ".join(row.notices), saved))
    if rows:
        _print_some(("RUN", "STATE", "COST", "WOULD BE", "NOTICES", "SAVED"), rows, (2, 5))
    print(
        f"With {usd(trial.budget_usd)} a run: {trial.stopped:,} stopped ({trial.stopped_completed:,} had completed), "
        f"{trial.warned:,} only warned ({trial.warned_completed:,} had completed), {usd(trial.saved_usd)} saved"
    )


def _print_some(header: tuple[str, ...], rows: list[tuple[str, ...]], right: tuple[int, ...]) -> None:
    print_table(header, rows[:_MOST_ROWS], right)
    if len(rows) > _MOST_ROWS:
        print(f"and {len(rows) - _MOST_ROWS:,} more, which --json lists")


@contextmanager
def _progress(what: str, *, shown: bool = True) -> Iterator[Progress]:
    if not (shown and sys.stderr.isatty()):
        yield silently
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
