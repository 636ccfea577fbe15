"""Events for the unit tests, with amounts in cents."""

from datetime import UTC, datetime, timedelta

from spendbus_events import runs
from spendbus_events.limits import Limits
from spendbus_events.usage import Usage

CENT = 10**7
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def envelope(name, minute=0):
    return {"id": f"run:{name}", "source": "test", "subject": "run", "time": NOON + timedelta(minutes=minute)}


def started(budget_cents=100, origin="live", **limits):
    data = runs.Start(limits=Limits(budget_nano_usd=budget_cents * CENT, **limits), origin=origin)
    return runs.RunStarted(**envelope(1), seq=1, data=data)


def usage(cents, key="a", source="provider", **more):
    cost_nano_usd = None if cents is None else cents * CENT
    return Usage(model_key=key, cost_nano_usd=cost_nano_usd, cost_source=source, **more)


def reported(seq, data, minute=0):
    return runs.UsageReported(**envelope(seq, minute), seq=seq, data=data)


def ended(seq, state="completed", **more):
    return runs.RunEnded(**envelope(seq), seq=seq, data=runs.End(state=state, **more))


def lost(after_seq):
    return runs.RunLost(**envelope("lost"), data=runs.Silence(after_seq))


def abort_requested(by, minute=0):
    return runs.AbortRequested(**envelope(by, minute), data=runs.Request(by))


def run_of(*usages, **limits):
    return [started(**limits), *(reported(seq, each) for seq, each in enumerate(usages, 2))]


def names(decisions):
    return [decision.id.removeprefix("run:") for decision in decisions]
