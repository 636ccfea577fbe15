"""What the benchmarks share: figures and their table, and a bus of their own."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from rich import box
from rich.console import Console
from rich.table import Table

from spendbus.bus import embedded
from spendbus.simulator.environment import without_accounts


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | str
    form: str = "{}"
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        return self.at_most is not None and self.value > self.at_most


def show(title: str, figures: list[Figure]) -> None:
    table = Table("figure", "measured", "target", "", title=title, box=box.MARKDOWN)
    for figure in figures:
        judged = [] if figure.at_most is None else [figure.form.format(figure.at_most), _verdict(figure)]
        table.add_row(figure.name, figure.form.format(figure.value), *judged)
    Console(width=200).print(table)


def _verdict(figure: Figure) -> str:
    return "MISSED" if figure.missed else "met"


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank."""
    return sorted(values)[max(0, -(-len(values) * percent // 100) - 1)]


@contextmanager
def own_bus() -> Iterator[Path]:
    """A temporary folder with an embedded bus already up, and an environment without the user's accounts."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder) / "spendbus"
        environment = without_accounts(os.environ) | {"HOME": folder, "SPENDBUS_HOME": str(home)}
        # An installed package has its bytecode, while a checkout may be compiled anew by every process.
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        with patch.dict(os.environ, environment, clear=True):
            try:
                embedded.ensure(home)
                yield Path(folder)
            finally:
                embedded.stop(home)
