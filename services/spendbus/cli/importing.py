"""`spendbus import`."""

from pathlib import Path

from rich.console import Console

from spendbus.audit.importing import Importer, is_export
from spendbus.cli.arguments import Pairs
from spendbus.cli.output import print_json, say, say_unreadable
from spendbus.errors import SettingsError
from spendbus.operate import operator_bus
from spendbus.settings import checked_labels, parse_labels, price_settings


async def import_(*paths: Path, label: Pairs = None, prices: Path | None = None, json: bool = False) -> None:
    """Turn other tools' logs, or an export, into events on the bus. Nothing is counted twice, and no notice is sent.

    Args:
        paths: Claude Code transcripts, stream-json logs, OpenCode's data or exports; logs may be folders.
        label: A label for the runs that come from logs. May be repeated.
        prices: A TOML file of your own prices, for logs. Default: SPENDBUS_PRICES.
        json: Print the counts as JSON.
    """
    if not paths:
        raise SettingsError("name what to import, as in: spendbus import ~/.claude/projects")
    labels, own_prices = checked_labels(parse_labels("--label", label or [])), price_settings(prices)
    exports = list(filter(is_export, paths))
    async with operator_bus() as bus:
        importer = Importer(bus)
        for path in exports:
            with Console(stderr=True).status("Importing the export"):
                await (await importer.look()).export(path)
        if logs := [path for path in paths if path not in exports]:
            await (await importer.look()).logs(logs, own_prices, labels)
        with Console(stderr=True).status("Waiting for the ledger"):
            await importer.folded()
    result = importer.result
    if json:
        return print_json(result)
    print(f"Imported {result.runs:,} runs as {result.events:,} events; {result.already_there:,} were counted already.")
    if labels and (exports or result.already_there):
        say("Runs from an export, and those that were counted already, keep their own labels.")
    return say_unreadable(result.unreadable_lines, result.unreadable)
