"""The last month of runs and spend, as the dashboard shows them. It does no I/O, and a repeat changes nothing."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from spendbus.ledger.spend import cost_rises
from spendbus_events.money import to_usd
from spendbus_events.snapshots import Snapshot

KEPT_S = 31 * 24 * 3600
MODEL = "model"
LABEL = "label:"
_SERIES = 7
_RECENT_S = 2 * 3600

LabelSet = frozenset[tuple[str, str]]


class Known(NamedTuple):
    position: int
    """In the stream of snapshots."""
    updated_at_s: float
    labels: Mapping[str, str]
    rises: tuple[tuple[int, str, int], ...]
    """Bucket, model and spend."""
    imported: bool


class Series(Struct):
    name: str | None
    """Null for runs without the label."""
    other: bool
    total_usd: float
    usd: list[float]


class Spend(Struct):
    start_s: int
    step_s: int
    total_usd: float
    series: list[Series]
    dimensions: list[str]


class View:
    def __init__(self, now_s: float = 0) -> None:
        self.live: dict[str, Snapshot] = {}
        self.known: dict[str, Known] = {}
        """In the order of their last change."""
        self._spend: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._recent: dict[int, Counter[LabelSet]] = defaultdict(Counter)
        self._recent_from_s = now_s - _RECENT_S

    def take(self, position: int, run: Snapshot) -> None:
        if before := self.known.pop(run.run_id, None):
            self._add(before, -1)
        rises = tuple(
            (at_s, sys.intern(entry.usage.model), nano_usd)
            for entry in run.entries.values()
            for at_s, nano_usd in cost_rises(entry)
            if nano_usd
        )
        labels, imported = (run.start.labels, run.start.origin == "imported") if run.start else ({}, False)
        self._add(known := Known(position, run.updated_at.timestamp(), labels, rises, imported), 1)
        self.known[run.run_id] = known
        if run.state == "running":
            self.live[run.run_id] = run
        else:
            self.live.pop(run.run_id, None)

    def age(self, now_s: float) -> None:
        at_s, self._recent_from_s = now_s - KEPT_S, max(self._recent_from_s, now_s - _RECENT_S)
        for bucket_s in [each for each in self._recent if each < self._recent_from_s]:
            del self._recent[bucket_s]
        for run_id in [run_id for run_id, known in self.known.items() if known.updated_at_s < at_s]:
            self._add(self.known.pop(run_id), -1)
            self.live.pop(run_id, None)
        for dimension, buckets in list(self._spend.items()):
            for bucket_s in [each for each in buckets if each < at_s]:
                del buckets[bucket_s]
            if not buckets:
                del self._spend[dimension]

    def newest(self, before_position: int | None, labels: Mapping[str, str]) -> Iterator[tuple[str, Known]]:
        for run_id, known in reversed(self.known.items()):
            if (before_position is None or known.position < before_position) and labels.items() <= known.labels.items():
                yield run_id, known

    def recent(self, since_s: int) -> Counter[LabelSet]:
        """Spend that counts against budgets, by set of labels. It reaches two hours back."""
        return sum((amounts for bucket_s, amounts in self._recent.items() if bucket_s >= since_s), Counter())

    def spend(self, dimension: str, start_s: int, step_s: int, steps: int) -> Spend:
        """The dearest values of a dimension, and the rest as one."""
        totals = [0] * steps
        by_value: dict[str, Counter[int]] = defaultdict(Counter)
        for index, amounts in self._between(MODEL, start_s, step_s, steps):
            totals[index] += amounts.total()
        for index, amounts in self._between(dimension, start_s, step_s, steps):
            for value, nano_usd in amounts.items():
                by_value[value][index] += nano_usd
        ranked = sorted(by_value.items(), key=lambda each: (-each[1].total(), each[0]))
        named: list[tuple[str | None, bool, list[int]]] = [
            (value, False, [amounts[index] for index in range(steps)]) for value, amounts in ranked[:_SERIES]
        ]
        other = [0] * steps
        for _, amounts_by_index in ranked[_SERIES:]:
            for index, nano_usd in amounts_by_index.items():
                other[index] += nano_usd
        named.append((None, True, other))
        named.append((None, False, [totals[index] - sum(row[index] for *_, row in named) for index in range(steps)]))
        series = [Series(name, rest, to_usd(sum(row)), list(map(to_usd, row))) for name, rest, row in named if any(row)]
        dimensions = [MODEL, *sorted(self._spend.keys() - {MODEL})[:100]]
        return Spend(start_s, step_s, to_usd(sum(totals)), series, dimensions)

    def _between(self, dimension: str, start_s: int, step_s: int, steps: int) -> Iterator[tuple[int, Counter[str]]]:
        for bucket_s, amounts in self._spend.get(dimension, {}).items():
            if 0 <= (index := (bucket_s - start_s) // step_s) < steps:
                yield index, amounts

    def _add(self, known: Known, sign: int) -> None:
        for at_s, model, nano_usd in known.rises:
            self._spend[MODEL][at_s][model] += sign * nano_usd
            if at_s >= self._recent_from_s and not known.imported:
                self._recent[at_s][frozenset(known.labels.items())] += sign * nano_usd
            for key, value in known.labels.items():
                self._spend[LABEL + key][at_s][value] += sign * nano_usd
