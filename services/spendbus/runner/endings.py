"""The ways in which a run ends."""

from typing import Any

from spendbus.errors import RunStopped
from spendbus_events.decisions import Abort
from spendbus_events.runs import MAX_ERROR_LENGTH, End

COMPLETED = End(state="completed")
BY_CALLER = End(state="cancelled", reason="caller")
BY_SIGNAL = End(state="interrupted", reason="signal")
OVER_BUDGET = End(state="failed", reason="budget_exceeded", error="the run reached the limit of its cost budget")
RUNNER_LOST = End(state="interrupted", reason="runner_lost", incomplete=True)


class Quoting(End, frozen=True, kw_only=True):
    """With a provider's or a runtime's own words. They may repeat a prompt or a key, so they stay off the bus."""

    quote: str


def failed(reason: str, error: str, quote: object = None) -> End:
    fields: dict[str, Any] = {"state": "failed", "reason": reason, "error": _one_line(error)}
    return Quoting(**fields, quote=_one_line(str(quote))) if quote else End(**fields)


def for_the_bus(ending: End, cost_nano_usd: int) -> End:
    return End(state=ending.state, reason=ending.reason, error=ending.error, cost_nano_usd=cost_nano_usd)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:MAX_ERROR_LENGTH]


def sign_in_failed(advice: str) -> End:
    return failed("sign_in_failed", f"the model provider refused the sign-in; {advice}")


def timed_out(timeout_s: float) -> End:
    return End(state="timed_out", reason="timeout", error=f"the run reached its timeout of {timeout_s:g} s")


def aborted(abort: Abort) -> End:
    if abort.reason == "operator":
        return End(state="cancelled", reason="operator", error=f"aborted by {abort.by}")
    if abort.reason == "unpriced_model":
        return failed(abort.reason, f"the model {abort.model!r} has no price; give it one in a prices file")
    return OVER_BUDGET


def is_stop_of(run_id: str, error: BaseException) -> bool:
    """Whether the error is only this run's refusal, from one task or from a group of them."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_stop_of(run_id, each) for each in error.exceptions)
    return isinstance(error, RunStopped) and error.outcome.run_id == run_id
