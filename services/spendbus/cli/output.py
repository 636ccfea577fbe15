"""Printing. Data goes to stdout and the rest to stderr. Text from users and agents is never markup or an escape."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from spendbus_events.money import dollars, to_nano_usd

if TYPE_CHECKING:
    from rich.text import Text

    from spendbus.outcome import Outcome

STYLES = {
    "info": "cyan",
    "warning": "yellow",
    "critical": "dark_orange",
    "exhausted": "red",
    "inactive": "magenta",
    "running": "cyan",
    "completed": "green",
    "failed": "red",
    "timed_out": "yellow",
}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str, *, lines: bool = False) -> str:
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    return text if lines else text.replace("\n", "\\n")


def usd(amount: float) -> str:
    return dollars(to_nano_usd(amount))


def cost_of(outcome: "Outcome") -> str:
    """With a plus where the bill may be higher."""
    return usd(outcome.cost_usd) + ("+" if outcome.incomplete or outcome.unpriced_models else "")


def say(line: str) -> None:
    print(inert(line), file=sys.stderr)


def say_unreadable(count: int, places: Sequence[str]) -> None:
    if count:
        say(f"{count:,} unreadable lines were left out; --json lists where. The first:")
        for place in places[:5]:
            say(f"  {place}")


def print_json(data: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(data)) + b"\n")


def print_table(
    header: Sequence[str] | None, rows: Iterable[Sequence["str | Text"]], right: Sequence[int] = ()
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=bool(header))
    rows = list(rows)
    shown = [index for index, column in enumerate(zip(*rows, strict=True)) if any(column)]
    for index in shown:
        name = header[index] if header else ""
        table.add_column(Text(inert(name)), justify="right" if index in right else "left", overflow="fold")
    for row in ([whole[index] for index in shown] for whole in rows):
        table.add_row(*(Text(inert(cell), STYLES.get(cell, "")) if isinstance(cell, str) else cell for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
