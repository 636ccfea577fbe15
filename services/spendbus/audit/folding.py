"""The record, folded again. Pure. Its memory follows the number of runs and decisions, not of events."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from spendbus.audit.checks import Problem, exactly
from spendbus.ledger.fold import MAX_LISTED, annotate, blank, evolve, fold, in_sequence
from spendbus.ledger.spend import cost_rises
from spendbus_events.budgets import Change
from spendbus_events.decisions import Decision
from spendbus_events.envelope import Envelope
from spendbus_events.limits import Limits
from spendbus_events.runs import Control, Numbered, RunEvent, UsageReported
from spendbus_events.snapshots import Moment, Snapshot, SnapshotTaken

OUR_RUNNER = "spendbus/runner"
EXPORTER = "spendbus/export"
"""The source of the line by which a filtered export says that it leaves out its threads' decisions."""


class Folded:
    def __init__(self, trial_nano_usd: int | None = None) -> None:
        self.events = 0
        self.without_budgets = False
        self.runs: dict[str, Snapshot] = {}
        self.expired: dict[str, int] = {}
        """The runs that are taken on their snapshot's word, up to this event."""
        self.changes: list[Change] = []
        self.decisions: dict[str, list[Decision]] = defaultdict(list)
        self.budget_decisions: list[Decision] = []
        self.problems: dict[str, list[Problem]] = defaultdict(list)
        self.spend_at: dict[tuple[str, int], Counter[int]] = {}
        """A run's spend by bucket, at each event that a budget's decision cites."""
        self.fallen: set[str] = set()
        self.late: set[str] = set()
        """Runs of other runners whose events overtook each other, so that a pool may have counted them with a gap."""
        self.trial_nano_usd = trial_nano_usd
        self.trial_reached: dict[str, list[Moment]] = defaultdict(list)
        self._trial_steps: dict[str, list[int]] = {}
        self._cited: dict[str, set[int]] = {}
        self._disordered: set[str] = set()

    def expect(self, decisions: Iterable[Envelope]) -> None:
        """Knowing beforehand which events the budgets' decisions cite saves reading their runs again."""
        for decision in decisions:
            if isinstance(decision, Decision) and decision.data.budget:
                for run_id, (seq, _) in decision.data.budget.runs.items():
                    self._cited.setdefault(run_id, set()).add(seq)

    def take(self, events: list[Envelope]) -> None:
        self.events += len(events)
        self._take(events)

    def to_read_again(self) -> set[str]:
        self.expect(self.budget_decisions)
        missed = {
            run_id
            for run_id, seqs in self._cited.items()
            if (run := self.runs.get(run_id)) and not run.gaps
            if any(0 < seq <= run.last_seq and (run_id, seq) not in self.spend_at for seq in seqs)
        }
        return (self._disordered | missed) - self.expired.keys()

    def take_again(self, run_id: str, history: list[RunEvent]) -> None:
        if self.runs.pop(run_id).gaps and all(event.source != OUR_RUNNER for event in history):
            self.late.add(run_id)
        for kept in (self.problems, self.trial_reached, self._trial_steps):
            kept.pop(run_id, None)
        self.fallen.discard(run_id)
        self._take([event for event, _ in in_sequence(history)])
        self.runs[run_id] = fold(history)

    def _take(self, events: list[Envelope]) -> None:
        runs, cited, trial = self.runs, self._cited, self.trial_nano_usd
        for event in events:
            if not isinstance(event, Numbered):
                self._take_other(event)
                continue
            run_id = event.subject
            run = runs.get(run_id)
            if run is None:
                run = runs[run_id] = blank(event)
            if event.seq <= run.last_seq:
                self._disordered.add(run_id)
                continue
            before_nano_usd = run.total_nano_usd
            evolve(run, event)
            if run.total_nano_usd < before_nano_usd or (type(event) is UsageReported and event.data.final):
                self._check_rise(run, event, before_nano_usd)
            if run_id in cited and event.seq in cited[run_id]:
                self.spend_at[run_id, event.seq] = _by_bucket(run)
            if trial:
                self._climb(run, event, trial)

    def _take_other(self, event: Envelope) -> None:
        if isinstance(event, Control):
            annotate(self.runs.setdefault(event.subject, blank(event)), event)
        elif isinstance(event, Decision):
            (self.budget_decisions if event.data.budget else self.decisions[event.subject]).append(event)
        elif isinstance(event, Change):
            self.changes.append(event)
        elif isinstance(event, SnapshotTaken) and event.data.run_id not in self.runs:
            self.runs[event.data.run_id], self.expired[event.data.run_id] = event.data, event.data.last_seq
        elif event.source == EXPORTER:
            self.without_budgets = True

    def _check_rise(self, run: Snapshot, event: Numbered, before_nano_usd: int) -> None:
        """Our runner never lowers a cost, and its last word on a key repeats the one before."""
        if run.total_nano_usd == before_nano_usd:
            return
        fell = run.total_nano_usd < before_nano_usd
        if event.source != OUR_RUNNER:
            if fell:
                self.fallen.add(run.run_id)
        elif (fell or not run.gaps) and len(problems := self.problems[run.run_id]) < MAX_LISTED:
            what = "the total falls" if fell else "final usage raises the total"
            detail = f"{what} from {exactly(before_nano_usd)} to {exactly(run.total_nano_usd)}"
            problems.append(Problem("falling_cost" if fell else "differing_total", run.run_id, event.seq, detail))

    def _climb(self, run: Snapshot, event: Numbered, trial_nano_usd: int) -> None:
        if (ahead := self._trial_steps.get(run.run_id)) is None:
            ahead = self._trial_steps[run.run_id] = trial_limits(run, trial_nano_usd).steps_nano_usd
        while ahead and run.total_nano_usd >= ahead[0]:
            self.trial_reached[run.run_id].append(Moment(event.seq, event.time, run.total_nano_usd))
            del ahead[0]


def trial_limits(run: Snapshot, budget_nano_usd: int) -> Limits:
    """The run's own thresholds and grace, around another budget."""
    return replace(run.start.limits if run.start else Limits(), budget_nano_usd=budget_nano_usd, observe=False)


def _by_bucket(run: Snapshot) -> Counter[int]:
    spend: Counter[int] = Counter()
    for entry in run.entries.values():
        for at_s, nano_usd in cost_rises(entry):
            spend[at_s] += nano_usd
    return spend
