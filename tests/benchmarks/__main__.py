"""uv run python -m tests.benchmarks [NAME...]. A benchmark is a module whose `measure` yields figures."""

import argparse
from importlib import import_module
from unittest import SkipTest

import structlog

from tests.benchmarks.harness import show

NAMES = (
    "audit",
    "dashboard",
    "holds",
    "holds_sdk",
    "logs",
    "opencode",
    "overhead",
    "peers",
    "pipeline",
    "shared",
    "shared_overshoot",
    "sweep",
    "soak",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", epilog="Exits with 1 if a target is missed.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # No completion line for each run.
    missed = False
    for name in names:
        try:
            figures = list(import_module(f"tests.benchmarks.{name}").measure())
        except SkipTest as skip:
            print(f"{name}: skipped: {skip}")
            continue
        show(name, figures)
        missed |= any(figure.missed for figure in figures)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
