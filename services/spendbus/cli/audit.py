"""`spendbus export` and `replay`."""

import sys
from pathlib import Path

from spendbus.audit.export import export as export_record
from spendbus.audit.replay import replay_bus, replay_file
from spendbus.cli.output import print_json, print_table
from spendbus.operate import operator_bus


async def export(*, json: bool = False) -> None:
    """Write every event and decision to stdout as CloudEvents, one a line. Saved state is left out.

    Args:
        json: Changes nothing: the output is always JSON lines.
    """
    async with operator_bus() as bus:
        await export_record(bus, sys.stdout.buffer.write)


async def replay(file: Path | None = None, /, *, json: bool = False) -> int:
    """Fold the events again, and check every total and decision. The exit status is 1 if there is a problem.

    Args:
        file: An export to check, with no server. Default: the bus.
        json: Print the result as JSON.
    """
    if file:
        result = await replay_file(file)
    else:
        async with operator_bus() as bus:
            result = await replay_bus(bus)
    if json:
        print_json(result)
        return 1 if result.problems else 0
    if result.problems:
        rows = [(each.kind, each.run_id or "", str(each.seq or ""), each.detail) for each in result.problems]
        print_table(("PROBLEM", "RUN", "SEQ", "DETAIL"), rows, right=(2,))
    set_aside = f", {result.set_aside:,} set aside" if result.set_aside else ""
    counts = f"{result.events:,} events{set_aside}, {result.runs:,} runs, ${result.cost_usd:,.6f}"
    print(f"{counts}: {len(result.problems) or 'no'} problems")
    return 1 if result.problems else 0
