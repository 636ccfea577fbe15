"""Replay: fold the record again, and check it against itself and against the snapshots."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from spendbus.audit import checks, export_file, rebuild, record
from spendbus.audit.budget_checks import Accounts, in_pools
from spendbus.audit.checks import Problem
from spendbus.audit.expired import expired_runs
from spendbus.audit.folding import Folded
from spendbus.audit.record import Progress, silently
from spendbus.audit.what_if import WhatIf, what_if
from spendbus.bus import lag, pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import SettingsError
from spendbus.ledger import store
from spendbus.ledger.fold import last_news
from spendbus_events import codec, subjects
from spendbus_events.budgets import Change
from spendbus_events.decisions import Decision
from spendbus_events.envelope import Envelope
from spendbus_events.money import to_usd
from spendbus_events.runs import RunEvent


class Replay(Struct, omit_defaults=True):
    events: int
    runs: int
    cost_usd: float
    set_aside: int
    problems: list[Problem]
    expired_runs: int = 0
    """Their first events are past the retention, so they are counted from their snapshots and not checked."""
    what_if: WhatIf | None = None
    rebuilt: rebuild.Rebuilt | None = None


class _Histories:
    """The events of the runs that one pass could not settle."""

    def __init__(self, folded: Folded) -> None:
        self._folded = folded
        self.wanted = folded.to_read_again()
        self._events: dict[str, list[RunEvent]] = defaultdict(list)

    def take(self, events: Iterable[Envelope]) -> None:
        for event in events:
            if event.subject in self.wanted and isinstance(event, RunEvent):
                self._events[event.subject].append(event)

    def settle(self) -> None:
        while self._events:
            self._folded.take_again(*self._events.popitem())


def replay_file(path: Path, trial_nano_usd: int | None = None, progress: Progress = silently) -> Replay:
    folded, unreadable = Folded(trial_nano_usd), list[str]()
    with export_file.opened(path) as file:
        folded.expect(export_file.closing_decisions(file))
        for batch in export_file.batches_in(file, progress):
            folded.take(batch.events)
            unreadable += batch.unreadable
        if not folded.events:
            cause = f"{unreadable[0]}; it must be JSON lines in UTF-8, not compressed" if unreadable else "it is empty"
            raise SettingsError(f"{path} is not a spendbus export: {cause}")
        if (again := _Histories(folded)).wanted:
            for batch in export_file.batches_in(file, progress):
                again.take(batch.events)
            again.settle()
    result = _verdict(folded, set_aside=0)
    result.problems[:0] = [Problem("unreadable", None, None, each) for each in unreadable]
    result.problems += Accounts(folded).problems()
    return result


async def replay_bus(
    bus: Bus, trial_nano_usd: int | None = None, progress: Progress = silently, *, mend: bool = False
) -> Replay:
    """With `mend`, the snapshots and pools that differ are made anew, and the result is that of a second replay."""
    result, stale = await _BusReplay(bus, trial_nano_usd, progress).run()
    if mend:
        rebuilt = await rebuild.rebuild(bus, stale)
        if rebuilt.snapshots or rebuilt.pools:
            result, _ = await _BusReplay(bus, trial_nano_usd, progress).run()
        result.rebuilt = rebuilt
    return result


def _verdict(folded: Folded, set_aside: int, later: Iterable[Decision] = ()) -> Replay:
    problems, issued_since = list[Problem](), {decision.id for decision in later}
    for run_id, run in folded.runs.items():
        problems += checks.in_events(run)
        problems += folded.problems.get(run_id, ())
        problems += checks.in_decisions(run, folded.decisions.get(run_id, ()), issued_since)
    for run_id in sorted(folded.decisions.keys() - folded.runs.keys()):
        problems += map(checks.unfounded, folded.decisions[run_id])
    cost_usd = to_usd(sum(run.total_nano_usd for run in folded.runs.values()))
    return Replay(folded.events, len(folded.runs), cost_usd, set_aside, problems, len(folded.expired), what_if(folded))


class _BusReplay:
    """It judges the record up to one cut. What is stored after that is read only to excuse the caches."""

    def __init__(self, bus: Bus, trial_nano_usd: int | None, progress: Progress) -> None:
        self.bus, self.progress = bus, progress
        self.folded = Folded(trial_nano_usd)
        self.unreadable: list[Problem] = []

    async def run(self) -> tuple[Replay, rebuild.Stale]:
        bus, folded = self.bus, self.folded
        folded.take([codec.decode(data) for data in (await expired_runs(bus)).values()])
        cut = await record.cut(bus)
        await self._read_grounds(cut)
        set_aside = await self._read_events(cut.events)
        folded.without_budgets = False  # Only a file may say so.
        await lag.catch_up(bus)
        later = [each async for each, _ in record.stored_decisions(bus, cut.decisions) if isinstance(each, Decision)]
        result = _verdict(folded, set_aside, later)
        accounts = Accounts(folded, [each for each in later if each.data.budget])
        pools = await rebuild.stored_pools(bus)
        suspects = await self._suspects()

        tail: list[Envelope] = []
        async for batch, _ in record.stored_events(bus, await streams.end_of(bus, streams.EVENTS), after=cut.events):
            tail += batch.events
        moved = {event.subject for event in tail}
        changed = {each.subject async for each, _ in record.stored_changes(bus, cut.changes) if each}
        stored = {scope: pools[subject] for scope in accounts.by_scope if (subject := subjects.pool(scope)) in pools}
        moving = {scope for scope in accounts.by_scope if scope.name in changed}
        for scope, (_, pool) in stored.items():
            if pool and tail and not scope.generation:  # A run that started since may have brought a thread a new cap.
                settings = accounts.by_scope[scope].settings
                moving |= {scope} if settings and pool.revision > settings[-1].revision else set()
        result.problems += [*self.unreadable, *accounts.problems(moving)]

        stale = rebuild.Stale(folded.runs, {}, [])
        for run_id, (position, problem, ahead) in suspects.items():
            if not (ahead and run_id in moved):
                result.problems.append(problem)
                stale.snapshots[run_id] = None if run_id in moved else position

        folded.take(tail)
        since = Accounts(folded).by_scope if tail else accounts.by_scope
        totals = {scope: pool.spent_nano_usd if pool else None for scope, (_, pool) in stored.items()}
        for scope, problem in in_pools(accounts.by_scope, totals, since):
            if scope.name not in changed:
                result.problems.append(problem)
                if moved.isdisjoint(since[scope].parts):
                    stale.pools.append((accounts.by_scope[scope], stored.get(scope, rebuild.NO_POOL)))
        return result, stale

    async def _read_grounds(self, cut: record.Cut) -> None:
        sources = (
            ("change", record.stored_changes(self.bus), cut.changes),
            ("decision", record.stored_decisions(self.bus), cut.decisions),
        )
        for what, source, end in sources:
            async for event, delivery in source:
                if delivery.position > end:
                    continue
                if isinstance(event, Change | Decision):
                    self.folded.take([event])
                elif event is None:
                    self.unreadable.append(Problem("unreadable", None, None, f"{what} {delivery.position} on the bus"))
        self.folded.events = 0
        self.folded.expect(self.folded.budget_decisions)

    async def _read_events(self, end: int) -> int:
        """Gives the number that are set aside."""
        folded, positions, set_aside = self.folded, dict[str, int](), 0
        async for batch, _ in record.stored_events(self.bus, end, positions=positions):
            folded.take(batch.events)
            set_aside += len(batch.unreadable)
            self.progress(folded.events + set_aside, end)
        if (again := _Histories(folded)).wanted:
            stored: dict[str, list[tuple[int, Envelope]]] = {run_id: [] for run_id in again.wanted}
            async for batch, kept in record.stored_events(self.bus, end):
                again.take(batch.events)
                for event, delivery in zip(batch.events, kept, strict=True):
                    if event.subject in stored:
                        stored[event.subject].append((delivery.position, event))
                self.progress(kept[-1].position if kept else 0, end)
            again.settle()
            positions |= {run_id: last_news(events) for run_id, events in stored.items()}
        for run_id, position in positions.items():
            folded.runs[run_id].position = position
        return set_aside

    async def _suspects(self) -> dict[str, tuple[int, Problem, bool]]:
        """For each snapshot that differs: its position, how it differs, and whether later events could explain that."""
        runs, seen = self.folded.runs, set[str]()
        suspects: dict[str, tuple[int, Problem, bool]] = {}
        async for batch in pull.read(self.bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*"):
            for delivery in batch:
                seen.add(run_id := delivery.subject.rpartition(".")[2])
                suspects.pop(run_id, None)  # A live run's snapshot comes again each time that it is rewritten.
                run, stored = runs.get(run_id), store.readable(run_id, delivery.data)
                if problem := checks.in_cache(run_id, run, stored):
                    ahead = stored is not None and (run is None or stored.last_seq >= run.last_seq)
                    suspects[run_id] = (delivery.position, problem, ahead)
        for run_id in sorted(runs.keys() - seen):
            suspects[run_id] = (0, next(checks.in_snapshot(runs[run_id], None)), False)
        return suspects
