"""Replay: fold the record again, and check it against itself and against the snapshots."""

from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec import Struct

from spendbus.audit import checks, record
from spendbus.audit.checks import Problem
from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import SettingsError
from spendbus.ledger import store
from spendbus.ledger.fold import annotate, blank, evolve, fold
from spendbus_events import subjects
from spendbus_events.decisions import Decision
from spendbus_events.money import to_usd
from spendbus_events.runs import Control, Numbered, RunEvent
from spendbus_events.snapshots import Snapshot


class Replay(Struct):
    events: int
    runs: int
    cost_usd: float
    set_aside: int
    problems: list[Problem]


class _Folded:
    """Its memory follows the number of runs: only those whose events repeat or come late are read a second time."""

    def __init__(self) -> None:
        self.events = 0
        self.runs: dict[str, Snapshot] = {}
        self.decisions: dict[str, list[Decision]] = defaultdict(list)
        self.unreadable: list[str] = []

    async def read(self, source: record.Record) -> None:
        runs, out_of_order = self.runs, set()
        async for batch in source():
            self.events += len(batch.events)
            self.unreadable += batch.unreadable
            for event in batch.events:
                if isinstance(event, Numbered):
                    run = runs.get(event.subject) or runs.setdefault(event.subject, blank(event))
                    if event.seq > run.last_seq:
                        evolve(run, event)
                    else:
                        out_of_order.add(event.subject)
                elif isinstance(event, Control):
                    annotate(runs.setdefault(event.subject, blank(event)), event)
                elif isinstance(event, Decision) and not event.data.budget:
                    self.decisions[event.subject].append(event)
        histories: dict[str, list[RunEvent]] = defaultdict(list)
        if out_of_order:
            async for batch in source():
                for event in batch.events:
                    if event.subject in out_of_order and isinstance(event, RunEvent):
                        histories[event.subject].append(event)
        runs |= {run_id: fold(events) for run_id, events in histories.items()}

    def verdict(self, problems: list[Problem], set_aside: int) -> Replay:
        for run_id, run in self.runs.items():
            problems += checks.in_events(run)
            problems += checks.in_decisions(run, self.decisions.pop(run_id, ()))
        problems += [checks.unfounded(each) for strays in self.decisions.values() for each in strays]
        cost_usd = to_usd(sum(run.total_nano_usd for run in self.runs.values()))
        return Replay(self.events, len(self.runs), cost_usd, set_aside, problems)


async def replay_file(path: Path) -> Replay:
    folded = _Folded()
    await folded.read(record.in_file(path))
    if folded.unreadable and not folded.events:
        raise SettingsError(f"{path} is not a spendbus export: {folded.unreadable[0]}")
    return folded.verdict([Problem("unreadable", None, None, each) for each in folded.unreadable], set_aside=0)


async def replay_bus(bus: Bus) -> Replay:
    end = (await streams.state(bus, streams.EVENTS))["last_seq"]

    async def events() -> AsyncIterator[record.Batch]:
        async for batch, _ in record.stored_events(bus, end):
            yield batch

    folded = _Folded()
    await folded.read(events)
    await record.catch_up(bus)
    async for decision, _ in record.stored_decisions(bus):
        if isinstance(decision, Decision) and not decision.data.budget:
            folded.decisions[decision.subject].append(decision)
    problems: list[Problem] = []
    unchecked = dict(folded.runs)
    async for batch in pull.read(bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*"):
        for delivery in batch:
            stored = store.snapshot_in(delivery.data)
            if run := unchecked.pop(stored.run_id, None):
                problems += checks.in_snapshot(run, stored)
            if stored.position > end:  # The run went on meanwhile, and its later decisions are not ours to judge.
                seen_seq = run.last_seq if run else -1
                mine = folded.decisions[stored.run_id]
                mine[:] = [decision for decision in mine if decision.data.seq <= seen_seq]
    for run in unchecked.values():
        problems += checks.in_snapshot(run, None)
    return folded.verdict(problems, set_aside=len(folded.unreadable))
