"""/metrics, in Prometheus's text format. docs/alerts.md lists the series."""

import asyncio
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, cast, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString
from starlette.requests import Request
from starlette.responses import Response

from spendbus.bus import lag, pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import BusError, SettingsError
from spendbus.ledger import store
from spendbus.policy.ladder import LEVELS
from spendbus.policy.standing import status_of
from spendbus.tasks import Loop
from spendbus.web.counts import DELAYS_S, MOST_VALUES, SPEND, UNPRICED, Counts
from spendbus.web.feed import Feed
from spendbus.web.view import KEPT_S, View
from spendbus_events import codec, subjects
from spendbus_events.decisions import AbortReason
from spendbus_events.money import to_usd

_NAMESPACE = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUS_TIMEOUT_S = 4.0

_Rows = Mapping[tuple[str, ...], float]


def namespace_from_environment() -> str:
    namespace = os.environ.get("SPENDBUS_METRICS_NAMESPACE", "").strip() or "spendbus"
    if not _NAMESPACE.fullmatch(namespace):
        raise SettingsError(
            f"SPENDBUS_METRICS_NAMESPACE must be up to 64 letters, digits or _, the first a letter; not {namespace!r}"
        )
    return namespace


class Metrics:
    """Like the feed, it outlives any one connection to the bus."""

    def __init__(self, feed: Feed, namespace: str, *, webhooks: bool) -> None:
        self._feed = feed
        self._namespace = namespace
        self._webhooks = webhooks
        self._counts = Counts(0)
        self._counted_from: tuple[View, str] | None = None
        self._loaded = False
        feed.on_snapshot.append(lambda run: self._counts.take_run(run))

    async def start(self, bus: Bus) -> list[Loop]:
        """Starts the feed too, since a new view must come with new counts."""
        info = await bus.api(f"STREAM.INFO.{streams.DECISIONS}")
        loops = await self._feed.start(bus)
        source = self._feed.view, info["created"]
        if not self._loaded or source != self._counted_from or info["state"]["last_seq"] < self._counts.position:
            self._counts, self._counted_from, self._loaded = Counts(time.time() - KEPT_S), source, False
        return [*loops, self._follow(bus), self._prune()]

    async def page(self, _: Request) -> Response:
        families: list[Metric] = []
        with suppress(BusError, TimeoutError):
            async with asyncio.timeout(_BUS_TIMEOUT_S):
                families = await self._from_the_bus()
        families.append(self._gauge("bus_up", "Whether this replica reaches the bus.", [], {(): bool(families)}))
        if self._loaded:  # Prometheus would take a count that is still being read for a burst of new events.
            families += self._counted()
        return Response(generate_latest(cast(Any, _Families(families))), media_type=_CONTENT_TYPE)

    async def _follow(self, bus: Bus) -> None:
        everything = f"{subjects.DECISIONS}.>"
        if not self._loaded:
            await self._read_runs(bus)
            async for batch in pull.read(bus, streams.DECISIONS, everything, from_position=self._counts.position + 1):
                await self._take(bus, batch)
            self._loaded = True
        async for batch in pull.follow(bus, streams.DECISIONS, everything, from_position=self._counts.position + 1):
            await self._take(bus, batch)

    async def _prune(self) -> None:
        while True:
            await asyncio.sleep(3600)
            if self._loaded:
                self._counts.forget_before(time.time() - KEPT_S)

    async def _read_runs(self, bus: Bus) -> None:
        """All of them, since the feed brings only the last month's."""
        async for batch in pull.read(bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*"):
            for run in await store.snapshots_in(bus, [(each.subject, each.data) for each in batch]):
                self._counts.take_run(run, first_reading=True)
        while not self._feed.loaded:
            await asyncio.sleep(0.02)

    async def _take(self, bus: Bus, batch: list[pull.Delivery]) -> None:
        found = [(decision, each.stored_at_s) for each in batch if (decision := codec.decision_in(each.data))]
        of_runs = {decision.subject for decision, _ in found if not decision.data.budget}
        unknown = [each for each in of_runs if each not in self._counts.runs and subjects.is_run_id(each)]
        runs = dict(zip(unknown, await store.snapshots(bus, unknown), strict=True))  # Old, or ahead of the feed.
        for run in filter(None, runs.values()):
            self._counts.take_run(run)
        for decision, stored_at_s in found:
            self._counts.take_decision(decision, stored_at_s, runs.get(decision.subject))
        self._counts.position = batch[-1].position

    def _counted(self) -> Iterator[Metric]:
        counts, counter = self._counts, self._counter
        labels, models = counts.labels.bounded(), counts.models.bounded()
        budgets = counts.budgets.bounded()
        aborts: _Rows = {
            (scope, reason): counts.aborts[scope, reason]
            for scope in ("run", "budget")
            for reason in get_args(AbortReason)
        }
        tokens: _Rows = {(model,): amounts[UNPRICED] for model, amounts in models.items()}
        live = sum(not run.start or run.start.origin != "imported" for run in self._feed.view.live.values())
        yield counter("cost_budget_event", "Notices of runs' own budgets.", ["label", "level"], _levels(labels))
        yield counter("shared_budget_event", "Notices of shared budgets.", ["budget", "level"], _levels(budgets))
        yield counter("aborts", "Aborts of a run, or of all under a shared budget.", ["scope", "reason"], aborts)
        yield counter("spend_usd", "Priced spend in US dollars.", ["label"], _spend(labels))
        yield counter("model_spend_usd", "Priced spend in US dollars, by model.", ["model"], _spend(models))
        yield counter("unpriced_runs", "Runs that used a model with no price.", [], {(): counts.unpriced_runs})
        yield counter("unpriced_tokens", "Tokens that have no price.", ["model"], tokens)
        yield self._gauge("live_runs", "Runs that are going now.", [], {(): live})
        yield HistogramMetricFamily(
            f"{self._namespace}_usage_to_decision_seconds",
            "From a run's usage event until its notice or abort is stored.",
            buckets=list(zip(map(floatToGoString, DELAYS_S), accumulate(counts.delays), strict=True)),
            sum_value=counts.delays_sum_s,
        )

    async def _from_the_bus(self) -> list[Metric]:
        bus, log = self._feed.link
        lags: dict[tuple[str, ...], float] = {(name,): await lag.of(bus, name) for name in streams.SERVICES}
        if self._webhooks:
            lags[streams.WEBHOOKS,] = await lag.of(bus, streams.WEBHOOKS)
        set_aside = (await streams.state(bus, streams.SET_ASIDE))["messages"]
        fill: dict[tuple[str, ...], float] = {}
        for name, budget in sorted((await log.refresh()).budgets.items())[:MOST_VALUES]:
            status = await status_of(bus, budget)
            fullest = status.copies[0] if status.copies else status
            fill[name,] = fullest.spent_usd / fullest.limit_usd
        return [
            self._gauge("consumer_lag", "Messages that a service has yet to finish.", ["service"], lags),
            self._counter("set_aside_events", "Messages that were no valid event.", [], {(): set_aside}),
            self._gauge("shared_budget_fill_ratio", "Spend over limit, of the fullest copy.", ["budget"], fill),
        ]

    def _counter(self, name: str, meaning: str, labels: Sequence[str], rows: _Rows) -> Metric:
        return _filled(CounterMetricFamily(f"{self._namespace}_{name}", meaning, labels=labels), rows)

    def _gauge(self, name: str, meaning: str, labels: Sequence[str], rows: _Rows) -> Metric:
        return _filled(GaugeMetricFamily(f"{self._namespace}_{name}", meaning, labels=labels), rows)


class _Families(list[Metric]):
    def collect(self) -> Iterable[Metric]:
        return self


def _filled(family: CounterMetricFamily | GaugeMetricFamily, rows: _Rows) -> Metric:
    for values, amount in sorted(rows.items()):
        family.add_metric(values, amount)
    return family


def _levels(by_value: Mapping[str, Counter[str]]) -> _Rows:
    """Every level stands at 0 before its first notice, or increase() would miss that one."""
    return {(value, level): amounts[level] for value, amounts in by_value.items() for level in LEVELS}


def _spend(by_value: Mapping[str, Counter[str]]) -> _Rows:
    return {(value,): to_usd(amounts[SPEND]) for value, amounts in by_value.items()}
