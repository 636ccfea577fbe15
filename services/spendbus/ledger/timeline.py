"""A run as a list of moments: spend, notices and the ending. Pure."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from spendbus.ledger.fold import blank, evolve, fold, in_sequence
from spendbus.policy.ladder import decide
from spendbus_events.decisions import Decision, NoticeIssued
from spendbus_events.money import to_usd
from spendbus_events.runs import NoticeDelivered, Numbered, RunEnded, RunEvent, RunStarted, StateSaved


class Step(Struct, frozen=True):
    time: datetime
    cost_usd: float
    kind: str
    """started, spend, notice, delivered, saved, abort or ended."""
    detail: str = ""


def timeline(events: Sequence[RunEvent]) -> list[Step]:
    if not events:
        return []
    decisions = decide(fold(events))
    run = blank(events[0])
    steps: list[Step] = []
    for event, _ in in_sequence(events):
        before_nano_usd = run.total_nano_usd
        evolve(run, event)
        moments = [("spend", "")] if run.total_nano_usd != before_nano_usd else _moments(event)
        moments += [_decided(decision) for decision in decisions if decision.data.seq == event.seq]
        steps += [Step(event.time, to_usd(run.total_nano_usd), *moment) for moment in moments]
    return steps


def _decided(decision: Decision) -> tuple[str, str]:
    return ("notice", decision.data.level) if isinstance(decision, NoticeIssued) else ("abort", decision.data.reason)


def _moments(event: Numbered) -> list[tuple[str, str]]:
    match event:
        case RunStarted():
            return [("started", event.data.runtime or "")]
        case NoticeDelivered():
            agent = event.data.agent
            return [("delivered", f"{event.data.level} to {agent if agent == 'root' else f'subagent …{agent[-6:]}'}")]
        case StateSaved():
            return [("saved", "")]
        case RunEnded():
            return [("ended", " / ".join(filter(None, (event.data.state, event.data.reason))))]
    return []
