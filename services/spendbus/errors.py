"""The errors that spendbus raises. Each message is one line for a person to act on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spendbus.outcome import Outcome


class SpendbusError(Exception):
    """The base of them all."""


class SettingsError(SpendbusError, ValueError):
    """A setting or an argument is wrong. Nothing was spent."""


class BusError(SpendbusError):
    """The bus cannot be reached, or refused a request."""


class UnknownRun(SpendbusError, LookupError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"there is no run {run_id!r} on this bus; `spendbus runs` lists them")


class RuntimeUnfit(SpendbusError):
    """The agent's runtime cannot be started or governed. Nothing was spent."""


class RunStopped(SpendbusError):
    """spendbus ended the run; `outcome.reason` says why. The message holds no amount."""

    def __init__(self, outcome: "Outcome") -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.public_message


class BudgetExceeded(RunStopped):
    """A budget, or the SDK's own ceiling, stopped the run."""
