"""Spend added up by day, month, provider, model, run and label. Pure."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, tzinfo
from functools import cache
from typing import Any

from msgspec import Struct

from spendbus.audit.spend import Spend
from spendbus.outcome import TokenTotals
from spendbus_events.money import to_usd

DIMENSIONS = ("day", "month", "provider", "model", "run")
LABEL = "label:"
MARKS = ("estimated", "incomplete", "unpriced", "subscription")


class Report(Struct):
    cost_usd: float
    recorded_cost_usd: float | None
    tokens: TokenTotals
    unpriced_models: list[str]
    marks: list[str]
    unreadable_lines: int
    unreadable: list[str]
    """Where the first of them are."""
    by_model: dict[str, dict[str, Any]]
    rows: list[dict[str, Any]]


class _Sum:
    __slots__ = ("cache_read", "cache_write", "input", "marks", "nano_usd", "output")

    def __init__(self) -> None:
        self.nano_usd: int | None = None
        self.input = self.output = self.cache_write = self.cache_read = 0
        self.marks: set[str] = set()

    def add(self, spend: Spend) -> None:
        tokens = spend.tokens
        self.input += tokens.input
        self.output += tokens.output
        self.cache_write += tokens.cache_write
        self.cache_read += tokens.cache_read
        if spend.cost_nano_usd is None:
            self.marks.add("unpriced")
        else:
            self.nano_usd = (self.nano_usd or 0) + spend.cost_nano_usd
        if spend.estimated or spend.incomplete or spend.subscription:
            flags = (spend.estimated, spend.incomplete, False, spend.subscription)
            self.marks.update(mark for mark, flag in zip(MARKS, flags, strict=True) if flag)

    def fields(self) -> dict[str, Any]:
        """The cost is null where none of the usage has a price."""
        return {
            "cost_usd": None if self.nano_usd is None else to_usd(self.nano_usd),
            "tokens": TokenTotals(self.input, self.output, self.cache_write, self.cache_read),
            "marks": [mark for mark in MARKS if mark in self.marks],
        }


class Tally:
    """Its memory follows the number of rows."""

    def __init__(self, by: Sequence[str], zone: tzinfo | None) -> None:
        self._by = by
        self._keys = [_key(dimension, zone) for dimension in by]
        self._total = _Sum()
        self._recorded_nano_usd: int | None = None
        self._models: dict[str, _Sum] = defaultdict(_Sum)
        self._rows: dict[tuple[str | None, ...], _Sum] = defaultdict(_Sum)

    def add(self, spends: Iterable[Spend]) -> None:
        for spend in spends:
            self._total.add(spend)
            self._models[spend.model].add(spend)
            self._rows[tuple([key(spend) for key in self._keys])].add(spend)
            if spend.recorded_nano_usd is not None:
                self._recorded_nano_usd = (self._recorded_nano_usd or 0) + spend.recorded_nano_usd

    def report(self, unreadable_lines: int = 0, unreadable: Sequence[str] = ()) -> Report:
        rows = sorted(self._rows.items(), key=lambda row: [part or "" for part in row[0]])
        total = self._total.fields()
        return Report(
            cost_usd=total["cost_usd"] or 0.0,
            recorded_cost_usd=None if self._recorded_nano_usd is None else to_usd(self._recorded_nano_usd),
            tokens=total["tokens"],
            unpriced_models=sorted(model for model, each in self._models.items() if "unpriced" in each.marks),
            marks=total["marks"],
            unreadable_lines=unreadable_lines,
            unreadable=list(unreadable),
            by_model={model: each.fields() for model, each in sorted(self._models.items()) if model},
            rows=[dict(zip(self._by, key, strict=True)) | each.fields() for key, each in rows],
        )


def _key(dimension: str, zone: tzinfo | None) -> Callable[[Spend], str | None]:
    if dimension in ("day", "month"):
        form = "%Y-%m-%d" if dimension == "day" else "%Y-%m"
        name = cache(lambda at_s: datetime.fromtimestamp(at_s, zone).strftime(form))
        return lambda spend: name(spend.bucket_start_s)
    if dimension.startswith(LABEL):
        label = dimension.removeprefix(LABEL)
        return lambda spend: spend.labels.get(label)
    attribute = "run_id" if dimension == "run" else dimension
    return lambda spend: getattr(spend, attribute)
