"""What holds save and what they cost, on real call costs in virtual time."""

import itertools
from statistics import mean

from spendbus_events.limits import Limits
from spendbus_events.money import NANO_PER_USD
from tests.benchmarks import virtual
from tests.benchmarks.harness import Figure, percentile
from tests.support import real_costs

SEEDS = range(1_000, 1_500)
"""policy/holds.py was tuned on seeds below 1,000."""


def measure():
    costs = real_costs.calls_nano_usd()
    yield Figure(f"{len(costs)} real calls: p50 / p99 / max", _spread(costs, NANO_PER_USD, "${:.3f}"))
    for draw in virtual.DRAWS:
        lost = _time_lost(draw, subagents=5, budget_usd=5)
        yield Figure(f"time lost, $5, 5 subagents, {draw}: mean", mean(lost), "{:.1%}", 0.1)
        yield Figure("  worst run", max(lost), "{:.1%}", 0.1)
    for budget_usd, subagents in [(5, 20), (1, 5)]:
        lost = [each for draw in virtual.DRAWS for each in _time_lost(draw, subagents, budget_usd)]
        yield Figure(f"time lost, ${budget_usd}, {subagents} subagents: p50 / p99 / max", _spread(lost, 1, "{:.0%}"))
    for budget_usd, subagents in itertools.product((1, 5), (0, 5, 20)):
        yield from _overshoot(budget_usd, subagents, max(costs))


def _time_lost(draw, subagents, budget_usd):
    """The same work with and without holds, for runs that end just under half of the budget."""
    budget_nano_usd = budget_usd * NANO_PER_USD
    lost = []
    for seed in SEEDS:
        team = virtual.team_under(draw, seed, subagents, budget_nano_usd // 2)
        held, free = (
            virtual.simulate(team, Limits(budget_nano_usd=budget_nano_usd, observe=observe)).duration_s
            for observe in (False, True)
        )
        lost.append(held / free - 1)
    return lost


def _overshoot(budget_usd, subagents, dearest_nano_usd):
    """Agents that never stop, with the subagents in the background on odd seeds."""
    limits = Limits(budget_nano_usd=budget_usd * NANO_PER_USD)
    runs = [
        virtual.simulate(virtual.endless_team(draw, seed, subagents), limits, background=seed % 2 == 1)
        for draw, seed in itertools.product(virtual.DRAWS, SEEDS)
    ]
    over = [run.billed_nano_usd - limits.hard_nano_usd for run in runs]
    name = f"overshoot, ${budget_usd}, {subagents} subagents: p50 / p99 / max"
    yield Figure(name, _spread(over, NANO_PER_USD, "${:.3f}"))
    yield Figure("  in dearest calls", _spread(over, dearest_nano_usd, "{:.2f}"))
    yield Figure("  runs with a late call", mean(run.started_late for run in runs), "{:.1%}")
    yield Figure("  runs whose root could save at 100%", mean(run.root_could_save for run in runs), "{:.1%}")


def _spread(values, unit, form):
    return " / ".join(form.format(percentile(values, percent) / unit) for percent in (50, 99, 100))
