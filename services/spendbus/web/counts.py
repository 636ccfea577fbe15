"""What the counters of /metrics stand at. They count all that the bus holds, so every replica arrives at the same."""

import heapq
import math
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

from spendbus_events.decisions import AbortIssued, Decision, NoticeIssued
from spendbus_events.snapshots import Snapshot

MOST_VALUES = 100
_MOST_KEPT_VALUES = 10_000
OTHER = "_other"
LABEL = "label"
DELAYS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, float("inf"))
SPEND, UNPRICED = "spend", "unpriced"


class Dimension:
    """Amounts for each value of a label that users choose."""

    def __init__(self) -> None:
        self._amounts: dict[str, Counter[str]] = defaultdict(Counter)
        self._first_s: dict[str, float] = {}

    def of(self, value: str, at_s: float) -> Counter[str]:
        if value not in self._amounts and len(self._amounts) >= _MOST_KEPT_VALUES:
            value = OTHER
        self._first_s[value] = min(at_s, self._first_s.get(value, at_s))
        return self._amounts[value]

    def bounded(self) -> dict[str, Counter[str]]:
        """The oldest values keep their names. Age is by the events' time, so the order of reading does not matter."""
        named = set(heapq.nsmallest(MOST_VALUES, self._first_s, key=lambda value: (self._first_s[value], value)))
        shown: dict[str, Counter[str]] = defaultdict(Counter)
        for value, amounts in self._amounts.items():
            shown[value if value in named else OTHER].update(amounts)
        return shown


class _Counted(NamedTuple):
    label: str
    started_at_s: float
    unpriced: bool
    entries: tuple[tuple[str, int, int], ...]
    """Each key, with the most that was seen of its cost and of its unpriced tokens."""
    ended_at_s: float = math.inf


class Counts:
    def __init__(self, horizon_s: float) -> None:
        self._horizon_s = horizon_s
        """A run that ended before this is counted by the first reading of the bus alone, and is not remembered."""
        self.labels, self.models, self.budgets = Dimension(), Dimension(), Dimension()
        self.aborts: Counter[tuple[str, str]] = Counter()
        self.unpriced_runs = 0
        self.delays = [0] * len(DELAYS_S)
        self.delays_sum_s = 0.0
        self.runs: dict[str, _Counted] = {}
        self.position = 0
        """In the stream of decisions."""

    def take_run(self, run: Snapshot, *, first_reading: bool = False) -> None:
        """Only rises count, so a repeated or older snapshot changes nothing, and no counter ever falls."""
        if (run.start and run.start.origin == "imported") or (not run.start and run.gaps and run.gaps[0][0] == 1):
            return  # While its start is still to come, its label and origin are not known.
        ended_at_s = math.inf if run.state == "running" else run.updated_at.timestamp()
        forgotten = ended_at_s < self._horizon_s and run.run_id not in self.runs
        if forgotten and not first_reading:
            return
        label, at_s = _label_of(run), run.started_at.timestamp()
        before = self.runs.get(run.run_id) or _Counted(label, at_s, False, ())
        by_label = self.labels.of(label, at_s)
        seen = {key: (nano_usd, tokens) for key, nano_usd, tokens in before.entries}
        for key, entry in run.entries.items():
            usage, (had_nano_usd, had_tokens) = entry.usage, seen.get(key, (0, 0))
            nano_usd = max(had_nano_usd, usage.known_cost_nano_usd or 0)
            tokens = max(
                had_tokens, usage.tokens.context + usage.tokens.output if usage.cost_source == "unknown" else 0
            )
            by_model = self.models.of(usage.model, at_s)
            by_label[SPEND] += nano_usd - had_nano_usd
            by_model[SPEND] += nano_usd - had_nano_usd
            by_model[UNPRICED] += tokens - had_tokens
            seen[key] = nano_usd, tokens
        unpriced = before.unpriced or run.unpriced is not None
        self.unpriced_runs += unpriced - before.unpriced
        if not forgotten:
            entries = tuple((sys.intern(key), *amounts) for key, amounts in seen.items())
            self.runs[run.run_id] = _Counted(label, at_s, unpriced, entries, ended_at_s)

    def forget_before(self, horizon_s: float) -> None:
        self._horizon_s = horizon_s
        self.runs = {run_id: run for run_id, run in self.runs.items() if run.ended_at_s >= horizon_s}

    def take_decision(self, decision: Decision, stored_at_s: float, unremembered: Snapshot | None) -> None:
        basis, run = decision.data.budget, self.runs.get(decision.subject)
        if isinstance(decision, NoticeIssued):
            if basis:
                self.budgets.of(basis.scope.name, stored_at_s)[decision.data.level] += 1
            elif run:
                self.labels.of(run.label, run.started_at_s)[decision.data.level] += 1
            elif unremembered:
                self.labels.of(_label_of(unremembered), unremembered.started_at.timestamp())[decision.data.level] += 1
        elif not decision.data.observe:
            self.aborts["budget" if basis else "run", decision.data.reason] += 1
        if not basis and not (isinstance(decision, AbortIssued) and decision.data.reason == "operator"):
            delay_s = max(0.0, stored_at_s - decision.time.timestamp())  # A run's decision bears its usage's time.
            self.delays[bisect_left(DELAYS_S, delay_s)] += 1
            self.delays_sum_s += delay_s


def _label_of(run: Snapshot) -> str:
    return sys.intern(run.start.labels.get(LABEL, "") if run.start else "")
