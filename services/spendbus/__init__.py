"""USD budgets for AI agents. This is the whole public API; docs/library.md describes it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spendbus.errors import (
    BudgetExceeded,
    BusError,
    RunStopped,
    RuntimeUnfit,
    SettingsError,
    SpendbusError,
    UnknownRun,
)
from spendbus.version import __version__

if TYPE_CHECKING:
    from spendbus import budgets
    from spendbus.outcome import Outcome
    from spendbus.runner.claude.client import Client
    from spendbus.runner.claude.query import query
    from spendbus.runner.opencode.library import opencode
    from spendbus.runner.own_loop import meter
    from spendbus_events.decisions import Notice

__all__ = [
    "BudgetExceeded",
    "BusError",
    "Client",
    "Notice",
    "Outcome",
    "RunStopped",
    "RuntimeUnfit",
    "SettingsError",
    "SpendbusError",
    "UnknownRun",
    "__version__",
    "budgets",
    "meter",
    "opencode",
    "query",
]

# Loaded on first use: the SDK alone takes half a second, which commands and services do not need.
_MODULES = {
    "Client": "spendbus.runner.claude.client",
    "Notice": "spendbus_events.decisions",
    "Outcome": "spendbus.outcome",
    "meter": "spendbus.runner.own_loop",
    "opencode": "spendbus.runner.opencode.library",
    "query": "spendbus.runner.claude.query",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "budgets":
            return import_module("spendbus.budgets")
        if name not in _MODULES:
            raise AttributeError(f"module 'spendbus' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
