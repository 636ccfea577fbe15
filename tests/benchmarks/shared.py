"""What shared budgets cost: the rate of runs far from the limit, and admission on a full bus."""

import asyncio
import json
import os
import time
from datetime import UTC, datetime
from statistics import median
from unittest.mock import patch

import spendbus
from spendbus import budgets
from spendbus.bus import lag, streams
from spendbus.bus.connection import Write
from spendbus.policy.budget_log import BudgetLog
from spendbus.simulator.calls import Reply
from spendbus.simulator.provider import Provider
from spendbus_events import codec, runs, subjects
from spendbus_events.budgets import BudgetOverridden, BudgetSet, Definition, Override, Shape
from spendbus_events.limits import Limits
from spendbus_events.usage import Usage
from tests.benchmarks.harness import Figure, own_bus
from tests.support.billed import work
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

RUNS = 50
CALLS = 25
CALL_S = 0.2
PAIRS = 3
USERS = 10_000
PAST_RUNS = 100_000
ADMISSIONS = 100
_LIMIT_NANO_USD = 10**14
_BATCH = 500


def measure():
    yield from rates()
    yield from admissions()


def rates():
    with own_bus():
        pairs = asyncio.run(_rate_pairs())
    yield Figure("50 runs without a shared budget, calls a second", median(free for free, _ in pairs), "{:.1f}")
    yield Figure("50 runs under one, calls a second", median(held for _, held in pairs), "{:.1f}")
    yield Figure("rate lost to a shared budget", median(1 - held / free for free, held in pairs), "{:.1%}", 0.05)


async def _rate_pairs():
    await budgets.set("large", limit_usd=10_000, match={"team": "held"})
    await _rate("held", calls=1)
    pairs = []
    for number in range(PAIRS):
        rate = {team: await _rate(team) for team in sorted(("free", "held"), reverse=number % 2 == 1)}
        pairs.append((rate["free"], rate["held"]))
    return pairs


async def _rate(team, calls=CALLS):
    """The runs' starts and flushes count too."""
    with Provider(lambda _: Reply(delay_s=CALL_S)) as provider:
        began_s = time.perf_counter()
        await asyncio.gather(*(work(provider.url, calls, labels={"team": team}) for _ in range(RUNS)))
        assert len(provider.calls) == RUNS * calls
        return len(provider.calls) / (time.perf_counter() - began_s)


def admissions():
    with own_bus() as folder, _unsynced(folder / "small") as small, _unsynced(folder / "large") as large:
        for cluster, users, past_runs in ((small, 10, 10), (large, USERS, PAST_RUNS)):
            asyncio.run(_fill(cluster, users, past_runs))
            cluster.kill(*streams.SERVICES)
            cluster.processes["nats"].terminate()
            cluster.processes.pop("nats").wait()
            _sync(cluster, "always")
            cluster.start("nats", *streams.SERVICES)
        for name, label in (("copies with overrides", "user"), ("separate budgets", "account")):
            few_s, many_s = asyncio.run(_admission_s(label, {small: 10, large: USERS}))
            yield Figure(f"admission, {name}: ten of each", few_s * 1000, "{:.1f} ms")
            yield Figure(f"admission, {name}: {USERS:,} and {PAST_RUNS:,} past runs", many_s * 1000, "{:.1f} ms")
            yield Figure(f"admission, {name}: ratio", many_s / few_s, "{:.2f}", 2)


def _unsynced(folder):
    cluster = Cluster(folder, services=())
    _sync(cluster, "2m")
    return cluster


def _sync(cluster, interval):
    path = cluster.folder / "nats.conf"
    config = json.loads(path.read_text())
    config["jetstream"]["sync_interval"] = interval
    path.write_text(json.dumps(config, indent=1))


async def _fill(cluster, users, past_runs):
    """The services themselves open the budgets and count the runs."""
    async with await cluster.connect("admin") as bus:
        await _append(bus, _changes(users))
        cluster.start(*streams.SERVICES)
        await _opened(bus)
        await _append(bus, (event for number in range(past_runs) for event in _past_run(number, users)))
        await _settled(bus)
    with patch.dict(os.environ, cluster.environment("operator")):
        assert (await budgets.show("org")).spent_usd == past_runs / 100


async def _append(bus, events):
    writes = [Write(subjects.of(event), codec.encode(event)) for event in events]
    for at in range(0, len(writes), _BATCH):
        await bus.append(writes[at : at + _BATCH])


async def _opened(bus):
    log = BudgetLog(bus)

    async def done():
        info = await bus.api(f"CONSUMER.INFO.{streams.BUDGETS}.{streams.CHANGES}")
        budgets = (await log.refresh()).budgets.values()
        return all(budget.open for budget in budgets) and not info["num_pending"] + info["num_ack_pending"]

    await eventually(done, 900)


async def _settled(bus):
    async with asyncio.timeout(900):
        while any([await lag.of(bus, service) for service in streams.SERVICES]):
            await asyncio.sleep(0.5)


def _changes(users):
    def defined(name, **shape):
        return BudgetSet, name, Definition(shape=Shape(**shape), limits=Limits(budget_nano_usd=_LIMIT_NANO_USD))

    changes = [defined("org"), defined("each", per="user")]
    for user in map(str, range(users)):
        changes.append((BudgetOverridden, "each", Override(value=user, limit_nano_usd=2 * _LIMIT_NANO_USD)))
        changes.append(defined(f"account-{user}", match={"account": user}))
    for revision, (kind, name, data) in enumerate(changes, 1):
        yield kind(**_envelope(name, revision), revision=revision, by="benchmark", data=data)


def _past_run(number, users):
    run_id, user = f"past-{number}", str(number % users)
    start = runs.Start(limits=Limits(), labels={"user": user, "account": user})
    yield runs.RunStarted(**_envelope(run_id, 1), seq=1, data=start)
    usage = Usage(model_key="m", cost_nano_usd=10**7, cost_source="provider", final=True)
    yield runs.UsageReported(**_envelope(run_id, 2), seq=2, data=usage)
    yield runs.RunEnded(**_envelope(run_id, 3), seq=3, data=runs.End(state="completed"))


def _envelope(subject, number):
    return {"id": f"{subject}:{number}", "source": "benchmark", "subject": subject, "time": datetime.now(UTC)}


async def _admission_s(label, users_by_cluster):
    """From entering `meter` until the first call may start, on each bus in turn."""
    times_s = {cluster: [] for cluster in users_by_cluster}
    for number in range(ADMISSIONS):
        for cluster, users in users_by_cluster.items():
            with patch.dict(os.environ, cluster.environment("runner")):
                began_s = time.perf_counter()
                async with spendbus.meter(labels={label: str(number * 97 % users)}) as run, run.call() as call:
                    times_s[cluster].append(time.perf_counter() - began_s)
                    call.record(model="m", usage={"input_tokens": 1}, cost_usd=0.01)
    return [median(each) for each in times_s.values()]
