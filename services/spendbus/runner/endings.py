"""The ways in which a run ends."""

from spendbus.errors import RunStopped
from spendbus_events.decisions import Abort
from spendbus_events.runs import MAX_ERROR_LENGTH, End

COMPLETED = End(state="completed")
BY_CALLER = End(state="cancelled", reason="caller")
BY_SIGNAL = End(state="interrupted", reason="signal")
OVER_BUDGET = End(state="failed", reason="budget_exceeded", error="the run reached the limit of its cost budget")
RUNNER_LOST = End(state="interrupted", reason="runner_lost", incomplete=True)


def failed(reason: str, error: str) -> End:
    return End(state="failed", reason=reason, error=" ".join(error.split())[:MAX_ERROR_LENGTH])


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
