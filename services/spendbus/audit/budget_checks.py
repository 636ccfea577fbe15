"""What replay checks of shared budgets and threads. Pure."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from spendbus.audit.checks import Problem, exactly, name_of
from spendbus.audit.folding import Folded
from spendbus.policy.catalogue import Budget, Catalogue, Part
from spendbus.policy.ladder import LEVELS
from spendbus_events import subjects
from spendbus_events.budgets import BudgetOverridden, Change
from spendbus_events.decisions import Basis, Decision, NoticeIssued, Scope
from spendbus_events.limits import Limits
from spendbus_events.snapshots import Snapshot


class Setting(NamedTuple):
    revision: int
    at_s: float
    limits: Limits


@dataclass
class Account:
    """What the record says of one pool."""

    scope: Scope
    parts: dict[str, Part] = field(default_factory=dict)
    spent_nano_usd: int = 0
    settings: list[Setting] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    counting: bool = False
    """Its budget is open and still has this shape, so all the matching spend belongs in the pool."""
    made_at_s: float = 0

    def problem(self, kind: str, seq: int | None, detail: str, run_id: str | None = None) -> Problem:
        scope = self.scope
        where = scope.name if scope.value is None else f"{scope.name} for {scope.value}"
        return Problem(kind, run_id, seq, detail, budget=where, window_start_s=scope.start_s or None)

    def limits_at(self, revision: int) -> Limits | None:
        at = bisect_right(self.settings, revision, key=lambda setting: setting.revision)
        return self.settings[at - 1].limits if at else None


def step_of(decision: Decision) -> int | None:
    """None for a decision that is not on the ladder."""
    if isinstance(decision, NoticeIssued):
        return LEVELS.index(decision.data.level) if decision.data.level in LEVELS else None
    return len(LEVELS) if decision.data.reason == "budget_exceeded" else None


def step_reached(limits: Limits, nano_usd: int) -> int:
    return limits.steps_reached(nano_usd) - 1


def in_log(changes: Iterable[Change]) -> Iterator[Problem]:
    before: Change | None = None
    for change in sorted(changes, key=lambda change: change.revision):
        due = before.revision + 1 if before else 1
        if change.revision > due:
            yield Problem("gap", None, due, f"the budgets' log skips to change {change.revision}", change.subject)
        elif change.revision < due and change != before:
            yield Problem("conflict", None, change.revision, "two different changes have this number", change.subject)
        before = change


class Accounts:
    """Every pool that the runs or the decisions name. `later` came after the record's cut, and are not judged."""

    def __init__(self, folded: Folded, later: Iterable[Decision] = ()) -> None:
        self._folded = folded
        self._later = list(later)
        self._unjudged = {decision.id for decision in self._later}
        self._changes = sorted(folded.changes, key=lambda change: change.revision)
        self._revisions: dict[int, set[int]] = defaultdict(set)
        self.by_scope: dict[Scope, Account] = {}
        for decision in sorted([*folded.budget_decisions, *self._later], key=lambda decision: decision.data.seq):
            assert decision.data.budget
            self._account(decision.data.budget.scope).decisions.append(decision)
        self._count_runs()
        self._find_settings()

    def problems(self, moving: Collection[Scope] = ()) -> Iterator[Problem]:
        """`moving` are the pools whose limits have changed since the record was cut."""
        yield from in_log(self._changes)
        for scope, account in self.by_scope.items():
            yield from _in_numbering(account)
            for decision in account.decisions:
                if decision.id not in self._unjudged:
                    yield from self._in_decision(account, decision)
            yield from self._in_repeats(account)
            if account.counting and scope not in moving and not self._folded.without_budgets:
                yield from self._in_ending(account)

    def _account(self, scope: Scope) -> Account:
        return self.by_scope.get(scope) or self.by_scope.setdefault(scope, Account(scope))

    def _count_runs(self) -> None:
        catalogue, generations = Catalogue(), dict[int, Budget]()
        for change in self._changes:
            catalogue.evolve(change)
            if budget := catalogue.budgets.get(change.subject):
                generations[budget.generation] = budget
                self._revisions[budget.generation].add(change.revision)
        present = {0, *(budget.generation for budget in catalogue.budgets.values())}
        retired = [
            generations[each] for each in {scope.generation for scope in self.by_scope} - present & {*generations}
        ]
        for run in self._folded.runs.values():
            if not run.start or run.start.origin == "imported":
                continue
            labels = run.start.labels.items()
            for budget in catalogue.of_run(run) + [each for each in retired if each.shape.match.items() <= labels]:
                for part in budget.parts(run):
                    self._count(run, part, budget, counting=budget.open and budget.generation in present)

    def _count(self, run: Snapshot, part: Part, budget: Budget, *, counting: bool) -> None:
        account = self._account(part.terms.scope)
        account.parts[run.run_id] = part
        account.spent_nano_usd += part.spent_nano_usd
        account.counting, account.made_at_s = counting, budget.made_at_s
        if budget.generation == 0 and part.terms.limits:
            # A thread's pool may not have seen the cap of a run that has only started.
            at_s = 0 if run.last_seq > 1 else float("inf")
            account.settings.append(Setting(part.terms.revision, at_s, part.terms.limits))

    def _find_settings(self) -> None:
        copies: dict[int, dict[str | None, list[Setting]]] = defaultdict(dict)
        for scope, account in self.by_scope.items():
            if scope.generation:
                account.settings = copies[scope.generation].setdefault(scope.value, [])
            else:
                account.settings.sort(key=lambda setting: setting.revision)
        catalogue = Catalogue()
        for change in self._changes:
            catalogue.evolve(change)
            if budget := catalogue.budgets.get(change.subject):
                known, at_s = copies[budget.generation], change.time.timestamp()
                for value in {change.data.value} & known.keys() if isinstance(change, BudgetOverridden) else known:
                    limits = budget.terms(value, at_s).limits
                    assert limits
                    known[value].append(Setting(change.revision, at_s, limits))

    def _in_decision(self, account: Account, decision: Decision) -> Iterator[Problem]:
        basis = decision.data.budget
        assert basis
        what = f"{name_of(decision)}, decision {decision.data.seq},"
        wrong_runs = list(self._in_basis(account, basis))
        for run_id, seq, fault in wrong_runs:
            yield account.problem("unfounded_decision", seq, f"the {what} {fault}", run_id)
        if fault := self._fault_in_total(account, decision, basis) or self._fault_in_level(account, decision, basis):
            yield account.problem("unfounded_decision", decision.data.seq, f"the {what} {fault}")

    def _in_basis(self, account: Account, basis: Basis) -> Iterator[tuple[str, int, str]]:
        scope = account.scope
        for run_id, (seq, cited_nano_usd) in basis.runs.items():
            spend = self._folded.spend_at.get((run_id, seq))
            if seq <= self._folded.expired.get(run_id, 0):
                continue
            if spend is None:
                yield run_id, seq, "counts this event, which is not in the record"
            elif run_id not in account.parts:
                yield run_id, seq, "counts this run, which is not under the budget"
            else:
                end_s = scope.end_s or float("inf")
                nano_usd = sum(rise for at_s, rise in spend.items() if scope.start_s <= at_s < end_s)
                if cited_nano_usd != nano_usd and not (run_id in self._folded.late and cited_nano_usd < nano_usd):
                    yield run_id, seq, f"counts {exactly(cited_nano_usd)}, but the events give {exactly(nano_usd)}"

    def _fault_in_total(self, account: Account, decision: Decision, basis: Basis) -> str:
        made_of_nano_usd = basis.earlier_nano_usd + sum(nano_usd for _, nano_usd in basis.runs.values())
        if made_of_nano_usd != decision.data.total_nano_usd:
            return f"has a total of {exactly(decision.data.total_nano_usd)}, but parts of {exactly(made_of_nano_usd)}"
        cited = (account.parts[run_id].spent_nano_usd for run_id in basis.runs if run_id in account.parts)
        others_nano_usd = account.spent_nano_usd - sum(cited)
        if not 0 <= basis.earlier_nano_usd <= others_nano_usd and not self._has_fallen(account):
            return f"counts {exactly(basis.earlier_nano_usd)} of earlier runs, which spent {exactly(others_nano_usd)}"
        return ""

    def _fault_in_level(self, account: Account, decision: Decision, basis: Basis) -> str:
        scope, data = account.scope, decision.data
        if (decision.subject, decision.id) != (scope.name, f"{scope.name}:{subjects.scope_key(scope)}:{data.seq}"):
            return "has the id or the subject of another"
        revisions = self._revisions[scope.generation] if scope.generation else {s.revision for s in account.settings}
        if basis.revision not in revisions or not (limits := account.limits_at(basis.revision)):
            return f"rests on revision {basis.revision}, which set no limit for it"
        if data.limit_nano_usd != limits.budget_nano_usd:
            return f"has a limit of {exactly(data.limit_nano_usd)}, but {exactly(limits.budget_nano_usd)} was set"
        if data.observe != limits.observe:
            return "differs from its budget in whether it only observes"
        if (step := step_of(decision)) is None:
            unpriced = any(self._folded.runs[run_id].unpriced for run_id in account.parts)
            return "" if unpriced and isinstance(decision, NoticeIssued) else "has no cause in the events"
        if step != step_reached(limits, data.total_nano_usd) or (
            isinstance(decision, NoticeIssued) and decision.data.percent != limits.thresholds_percent[step]
        ):
            return f"is not the level for {exactly(data.total_nano_usd)} of {exactly(limits.budget_nano_usd)}"
        return ""

    def _in_repeats(self, account: Account) -> Iterator[Problem]:
        numbered = {each.data.seq: each for each in account.decisions if each.id not in self._unjudged}.values()
        for again in [each for each in numbered if step_of(each) is None][1:]:
            yield account.problem("unfounded_decision", again.data.seq, f"the {name_of(again)} repeats")
        climbed = [(step, each) for each in numbered if (step := step_of(each)) is not None]
        for (step_before, before), (step, decision) in pairwise(climbed):
            assert before.data.budget
            assert decision.data.budget
            if step > step_before:
                continue
            since, until = before.data.budget.revision, decision.data.budget.revision
            least_nano_usd = 0 if self._has_fallen(account) else before.data.total_nano_usd
            between = (setting.limits for setting in account.settings if since < setting.revision <= until)
            if not any(step_reached(limits, least_nano_usd) < step for limits in between):
                detail = f"the {name_of(decision)} follows the {name_of(before)} with no raise of the limit between"
                yield account.problem("unfounded_decision", decision.data.seq, detail)

    def _in_ending(self, account: Account) -> Iterator[Problem]:
        number = max((each.data.seq for each in account.decisions), default=0) + 1
        steps = [step_of(each) for each in account.decisions]
        # A pool whose window is over may have ended with any of the limits from then on.
        end_s = account.scope.end_s or float("inf")
        held = [at for at, setting in enumerate(account.settings) if setting.at_s < end_s]
        if not held:
            return
        due = min(step_reached(setting.limits, account.spent_nano_usd) for setting in account.settings[held[-1] :])
        if due > next((step for step in reversed(steps) if step is not None), -1):
            what = f"{LEVELS[due]} notice" if due < len(LEVELS) else "abort (budget_exceeded)"
            detail = f"the {what} that a total of {exactly(account.spent_nano_usd)} calls for was never issued"
            yield account.problem("missing_decision", number, detail)
        if None not in steps:
            for run_id, part in account.parts.items():
                run = self._folded.runs[run_id]
                if part.unpriced_model and run.unpriced and run.started_at.timestamp() > account.made_at_s:
                    detail = "the inactive notice was never issued"
                    yield account.problem("missing_decision", run.unpriced.seq, detail, run_id)
                    break

    def _has_fallen(self, account: Account) -> bool:
        return any(run_id in account.parts for run_id in self._folded.fallen)


def _in_numbering(account: Account) -> Iterator[Problem]:
    before = 0
    for decision in account.decisions:
        number = decision.data.seq
        if number <= before:
            yield account.problem("unfounded_decision", number, f"the {name_of(decision)} repeats number {number}")
        elif number > before + 1:
            yield account.problem("missing_decision", before + 1, f"the decisions skip to number {number}")
        before = max(before, number)


def in_pools(
    accounts: Mapping[Scope, Account], stored_nano_usd: Mapping[Scope, int | None], since: Mapping[Scope, Account]
) -> Iterator[tuple[Scope, Problem]]:
    """The pools were read between two cuts of the record, so each total lies between `accounts` and `since`."""
    for scope, account in accounts.items():
        if not account.counting:
            continue
        nano_usd = stored_nano_usd.get(scope, 0)
        least, most = sorted((account.spent_nano_usd, since.get(scope, account).spent_nano_usd))
        if nano_usd is None or not least <= nano_usd <= most:
            says = "cannot be read" if nano_usd is None else f"says {exactly(nano_usd)}"
            detail = f"the events give {exactly(account.spent_nano_usd)}, but its pool {says}"
            yield scope, account.problem("differing_total", None, detail)
