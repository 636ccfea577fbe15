"""`spendbus report` and `suggest`."""

import csv
import gc
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from spendbus.audit.report import DIMENSIONS, LABEL, Report, Tally
from spendbus.audit.spend import Selection, Spend, bucket_of, spend_of
from spendbus.audit.suggest import Suggestion
from spendbus.audit.suggest import suggest as suggestion_for
from spendbus.cli.output import print_json, print_table, say, say_unreadable, usd
from spendbus.cli.selection import Filters
from spendbus.errors import SettingsError
from spendbus.prices import Prices
from spendbus.settings import price_settings
from spendbus_events.snapshots import Snapshot

_RECENT_S = 30 * 24 * 3600
_TOKEN_KINDS = ("input", "output", "cache_write", "cache_read")


async def report(
    *paths: Path,
    by: str = "day",
    filters: Filters = Filters(),  # noqa: B008
    prices: Path | None = None,
    json: bool = False,
    as_csv: Annotated[bool, Parameter(name="--csv")] = False,
) -> None:
    """Add up spend, from the bus or from other tools' logs.

    Args:
        paths: Claude Code transcripts, stream-json logs or OpenCode's data, as files or folders. Default: the bus.
        by: Any of day, month, provider, model, run and label:KEY, with commas between. Default: day.
        prices: A TOML file by which to price the tokens again.
        json: Print JSON.
        as_csv: Print CSV.
    """
    dimensions, selection = _dimensions(by), filters.selection
    if json and as_csv:
        raise SettingsError("give --json or --csv, not both")
    if paths and selection.labels:
        raise SettingsError("logs have no labels; leave out --label, or import them with one first")
    tally = Tally(dimensions, filters.zone)
    if paths:
        from spendbus.audit.logs import read_logs

        gc.disable()  # The process is about to end, and walking the price list for cycles only delays that.
        logs = read_logs(paths, price_settings(prices))
        gc.freeze()
        tally.add(spend for session in logs.sessions for spend in session.spends if selection.has(spend))
        result = tally.report(logs.unreadable_lines, logs.unreadable)
    else:
        own = price_settings(prices) if prices else None
        async for runs in _runs(selection):
            spends = (spend for run in runs for spend in spend_of(run) if selection.has(spend))
            tally.add((_repriced(spend, own) for spend in spends) if own else spends)
        result = tally.report()
    if json:
        print_json(result)
    elif as_csv:
        _print_csv(result, dimensions)
    else:
        _print_table(result, dimensions)
    if not json:
        say_unreadable(result.unreadable_lines, result.unreadable)


async def suggest(*, per: str | None = None, filters: Filters = Filters(), json: bool = False) -> None:  # noqa: B008
    """Propose a budget: a quarter above the 99th percentile of completed runs, by default of the last 30 days.

    Args:
        per: Propose one for each value of this label.
        json: Print JSON.
    """
    selection = filters.selection
    if selection.since_s is None:
        selection = replace(selection, since_s=bucket_of((selection.until_s or time.time()) - _RECENT_S))
    costs: dict[str | None, dict[str, int]] = defaultdict(dict)
    async for runs in _runs(selection):
        for run in runs:
            # A total that leaves something out would pull the budget too low.
            if run.state == "completed" and run.total_nano_usd and not run.unpriced and not run.incomplete:
                costs[run.start.labels.get(per) if per and run.start else None][run.run_id] = run.total_nano_usd
    found = [suggestion_for(value, list(costs[value].values())) for value in sorted(costs or [None], key=str)]
    if json:
        return print_json(found if per else found[0])
    for each in found:
        _print_suggestion(each, per)
    if not filters.since and not any(each.budget_usd for each in found):
        say("That is over 30 days; --since reaches further back.")
    return None


async def _runs(selection: Selection) -> AsyncIterator[list[Snapshot]]:
    from spendbus.audit.selected import selected_runs
    from spendbus.operate import operator_bus

    async with operator_bus() as bus:
        async for runs in selected_runs(bus, selection):
            yield runs


def _repriced(spend: Spend, prices: Prices) -> Spend:
    """A call's size is not kept, so list prices are those of a short context."""
    if prices.discount_percent or prices.names(spend.model):
        for provider in (spend.provider, None):
            cost = prices.cost(spend.model, spend.tokens, provider=provider, at_s=spend.bucket_start_s, context=0)
            if cost.nano_usd is not None:
                return msgspec.structs.replace(spend, cost_nano_usd=cost.nano_usd, estimated=True)
    return spend


def _dimensions(text: str) -> list[str]:
    dimensions = [part.strip() for part in text.split(",") if part.strip()]
    for each in dimensions:
        if each not in DIMENSIONS and not (each.startswith(LABEL) and each != LABEL):
            raise SettingsError(f"--by takes {', '.join(DIMENSIONS)} and label:KEY, not {each!r}")
    return list(dict.fromkeys(dimensions))


def _print_csv(result: Report, dimensions: list[str]) -> None:
    def text(cell: str | None) -> str:
        """A spreadsheet would run a cell that begins like a formula."""
        return f"'{cell}" if cell and cell.lstrip(" ")[:1] in tuple("=+-@\t\r\n") else cell or ""

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*dimensions, "cost_usd", *(f"{kind}_tokens" for kind in _TOKEN_KINDS), "marks"])
    for row in result.rows:
        cost = "" if row["cost_usd"] is None else f"{row['cost_usd']:.9f}"
        keys = (text(row[each]) for each in dimensions)
        writer.writerow([*keys, cost, *msgspec.structs.astuple(row["tokens"]), " ".join(row["marks"])])


def _print_table(result: Report, dimensions: list[str]) -> None:
    def figures(row: dict[str, Any]) -> list[str]:
        cost = "unpriced" if row["cost_usd"] is None else f"${row['cost_usd']:,.4f}"
        return [cost, *(f"{count:,}" for count in msgspec.structs.astuple(row["tokens"])), " ".join(row["marks"])]

    if not result.rows:
        return say("No spend matches. For the logs on this disk, try: spendbus report ~/.claude/projects")
    header = [each.removeprefix(LABEL).upper() for each in dimensions]
    rows = [[*(row[each] or "(none)" for each in dimensions), *figures(row)] for row in result.rows]
    if dimensions:
        rows.append(["total", *[""] * (len(dimensions) - 1), *figures(msgspec.structs.asdict(result))])
    header += ["COST", *(kind.replace("_", " ").upper() for kind in _TOKEN_KINDS), "MARKS"]
    print_table(header, rows, right=range(len(dimensions), len(dimensions) + 5))
    if result.unpriced_models:
        say(f"Not in the cost, for want of a price: {', '.join(result.unpriced_models)}. Give one with --prices.")
    return None


def _print_suggestion(suggestion: Suggestion, per: str | None) -> None:
    from spendbus.cli.output import inert

    whose = f"{per}={suggestion.value or '(none)'}: " if per else ""
    verdict = f"--budget {suggestion.budget_usd:.2f}" if suggestion.budget_usd else ""
    print(inert(whose + "; ".join(filter(None, [verdict, suggestion.note]))))
    if suggestion.runs:
        figures = ", ".join(f"{name} {usd(cost)}" for name, cost in suggestion.percentiles_usd.items())
        print(f"{suggestion.runs:,} completed runs: {figures}")
        most = max(each.runs for each in suggestion.distribution)
        rows = [
            (f"to {usd(b.up_to_usd)}", f"{b.runs:,}", "█" * -(-30 * b.runs // most)) for b in suggestion.distribution
        ]
        print_table(None, rows, right=(0, 1))
        print()
