"""How far 50 runs that start cold take a shared budget past its hard limit, on real call costs in virtual time."""

import random

from spendbus_events.limits import Limits
from spendbus_events.money import NANO_PER_USD
from tests.benchmarks import virtual
from tests.benchmarks.harness import Figure, percentile
from tests.support import real_costs
from tests.support.fleet import Fleet, Network, Plan, Setting, Step

SEEDS = range(1_000, 1_100)
RUNS = 50


class _Bill:
    """Real calls can cost more than their hold, so this witness measures and does not judge."""

    nano_usd = 0

    def called(self, _now_s, _run_id, _labels, step):
        self.nano_usd += step.cost_nano_usd

    def _ignore(self, *_):
        pass

    limit_set = decided = refused = _ignore


def measure():
    dearest_nano_usd = max(real_costs.calls_nano_usd())
    yield Figure("dearest call", dearest_nano_usd / NANO_PER_USD, "${:.3f}")
    for budget_usd in (1, 20):
        over = [_overshoot_nano_usd(budget_usd, seed) for seed in SEEDS]
        p50, p99, most = (percentile(over, percent) / NANO_PER_USD for percent in (50, 99, 100))
        yield Figure(f"overshoot, ${budget_usd}: p50 / p99 / max", f"${p50:.3f} / ${p99:.3f} / ${most:.3f}")
        calls = (percentile(over, percent) / dearest_nano_usd for percent in (50, 99, 100))
        yield Figure("  in dearest calls", " / ".join(f"{each:.2f}" for each in calls))
        yield Figure("  seeds that stopped short of the hard limit", sum(each < 0 for each in over), at_most=0)


def _overshoot_nano_usd(budget_usd, seed):
    limits, bill = Limits(budget_nano_usd=budget_usd * NANO_PER_USD), _Bill()
    draw, chance = virtual.DRAWS[seed % 2], random.Random(seed)
    plans = [Plan({}, [_steps(draw, f"{seed}:{run}")], starts_after_s=chance.uniform(0, 0.1)) for run in range(RUNS)]
    assert not Fleet(seed, [Setting("all", limits)], plans, Network(), bill).run(3600)
    return bill.nano_usd - limits.hard_nano_usd


def _steps(draw, seed):
    """At ten times the pace, since waiters ask again each second and that is most of the work."""
    return (Step(each.cost_nano_usd, each.call_s / 10, each.tools_s / 10) for each in virtual.steps(draw, seed))
