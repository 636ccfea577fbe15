"""The catalogue, pools and leases, a case at a time."""

import pytest

from spendbus.ledger.fold import fold
from spendbus.policy import leases
from spendbus.policy.catalogue import Catalogue
from spendbus.policy.pool import adopt, count, judge
from spendbus_events.asks import Claim
from spendbus_events.budgets import BudgetOverridden, BudgetRemoved, BudgetSet, Definition, Override, Pool, Shape
from spendbus_events.limits import Limits
from tests.unit.given import CENT, NOON, ended, lost, reported, run_of, started, usage

NOON_S = NOON.timestamp()
TO_MIDNIGHT = 12 * 60
TOMORROW_S = NOON_S + 86_400


class Budgets(Catalogue):
    def log(self, kind, name, **fields):
        self.evolve(kind(id="", source="", subject=name, time=NOON, revision=self.revision + 1, by="test", **fields))

    def set(self, name="org", cents=100, grace=15, after_position=0, **shape):
        limits = Limits(budget_nano_usd=cents * CENT, grace_percent=grace)
        self.log(BudgetSet, name, data=Definition(shape=Shape(**shape), limits=limits, after_position=after_position))
        return self.budgets[name]


def snapshot(events):
    run = fold(events)
    run.position = run.last_seq
    return run


def take(pools, budget, events, now_s=NOON_S):
    for part in budget.parts(run := snapshot(events)):
        pool = pools.setdefault(part.terms.scope, Pool(part.terms.scope, 0))
        adopt(pool, part.terms, now_s)
        count(pool, run, part)
        judge(pool, now_s)
    return pool


def spending(*cents):
    return run_of(*map(usage, cents))


def claim(pool, number, run_id="run", cents=40):
    asked = Claim(number, seq=1, want_nano_usd=cents * CENT)
    return leases.claim(pool, run_id, asked, most_nano_usd=0, now_s=NOON_S, valid_s=10).verdict


def test_a_run_that_crosses_midnight_pays_each_day_its_part():
    pools, events = {}, [started(), reported(2, usage(120), TO_MIDNIGHT - 1), reported(3, usage(150), TO_MIDNIGHT)]
    take(pools, Budgets().set(window="day"), events)
    first, second = sorted(pools.values(), key=lambda pool: pool.scope.start_s)
    assert (first.spent_nano_usd, second.spent_nano_usd) == (120 * CENT, 30 * CENT)
    assert (claim(first, 1), claim(second, 1)) == ("refuse", "go")


def test_a_late_event_counts_in_its_own_window_under_the_limit_that_it_ended_with():
    pools, budgets = {}, Budgets()
    take(pools, budgets.set(window="day"), spending(10))
    pool = take(pools, budgets.set(cents=1000, window="day"), spending(10, 95), TOMORROW_S)
    assert (len(pools), pool.spent_nano_usd, pool.levels) == (1, 95 * CENT, ["critical"])


def test_windows_that_were_over_when_the_budget_was_made_are_not_counted():
    run = snapshot([started(), reported(2, usage(70), -24 * 60), reported(3, usage(80))])
    assert [part.spent_nano_usd for part in Budgets().set(window="day").parts(run)] == [10 * CENT]


def test_snapshots_count_in_any_order_and_any_number_of_times():
    pools, budget = {}, Budgets().set()
    for events in (spending(10, 60), spending(10), spending(10, 60)):
        pool = take(pools, budget, events)
    assert (pool.spent_nano_usd, pool.levels) == (60 * CENT, ["info"])


@pytest.mark.parametrize(
    ("events", "history", "stale"),
    [(spending(10), False, True), ([*spending(10), ended(3)], True, False), (spending(10, 20, 30), False, False)],
)
def test_only_the_opening_may_count_a_snapshot_from_before_the_budget(events, history, stale):
    [part] = Budgets().set(after_position=3).parts(snapshot(events))
    assert (part.history, part.stale) == (history, stale)


@pytest.mark.parametrize(
    ("labels", "names"),
    [({}, ["org"]), ({"team": "web"}, ["web", "org"]), ({"env": "ci"}, ["org"])],
)
def test_a_run_matches_the_budgets_whose_every_pair_it_has(labels, names):
    budgets = Budgets()
    budgets.set("web", match={"team": "web"})
    budgets.set("web-ci", match={"team": "web", "env": "ci"})
    budgets.set("org")
    assert [each.name for each in budgets.matching(labels)] == names
    assert [each.name for each in budgets.matching({"env": "ci", "team": "web"})] == ["web", "web-ci", "org"]


def test_an_imported_run_counts_against_nothing():
    (budgets := Budgets()).set()
    assert budgets.of_run(snapshot([started(origin="imported")])) == []


def test_an_override_lasts_while_the_copies_are_of_the_same_label():
    def cents(budget, **labels):
        return budget.terms_for(labels, NOON_S).limits.budget_nano_usd // CENT

    budget = (budgets := Budgets()).set(per="user")
    budgets.log(BudgetOverridden, "org", data=Override(value="ann", limit_nano_usd=500 * CENT))
    assert (cents(budget, user="ann"), cents(budget, user="bo"), cents(budget)) == (500, 100, 100)
    assert cents(budgets.set(per="user", window="day"), user="ann") == 500
    assert cents(budgets.set(per="team"), team="ann") == 100


def test_a_new_shape_is_counted_anew_and_a_new_limit_is_not():
    budgets = Budgets()
    first = budgets.set(match={"team": "a"}).generation
    assert budgets.set(cents=5, match={"team": "a"}).generation == first
    assert budgets.set(match={"team": "b"}).generation > first
    assert budgets.matching({"team": "a"}) == []
    budgets.log(BudgetRemoved, "org")
    assert budgets.matching({"team": "b"}) == []


@pytest.mark.parametrize(
    ("cents", "levels"), [(105, ["exhausted"]), (150, ["exhausted", "warning"]), (185, ["exhausted", "critical"])]
)
def test_a_raise_arms_the_levels_above_the_spend_even_if_more_spend_comes_with_it(cents, levels):
    pools, budgets = {}, Budgets()
    take(pools, budgets.set(), spending(105))
    pool = take(pools, budgets.set(cents=200), spending(105, cents))
    assert pool.levels == levels
    assert "exhausted" not in [notice.data.level for notice in pool.for_agents]


@pytest.mark.parametrize(("grace", "cents", "verdict"), [(0, 99, "go"), (0, 100, "refuse"), (15, 100, "go")])
def test_without_grace_the_limit_is_the_hard_stop(grace, cents, verdict):
    pool = take({}, Budgets().set(grace=grace), spending(cents))
    assert claim(pool, 1) == verdict
    assert hasattr(pool.unsent[-1].data, "reason") == (verdict == "refuse")


def test_a_repeated_claim_leaves_the_lease_that_the_first_was_given():
    pool = take({}, Budgets().set(), spending(10))
    assert [claim(pool, 1), claim(pool, 1, "other", 90), claim(pool, 1)] == ["go", "wait", "wait"]
    assert pool.shares["run"].lease


def test_a_claim_that_comes_after_the_ending_gets_no_lease():
    pool = take({}, Budgets().set(), [*spending(10), ended(3)])
    claim(pool, 7)
    assert pool.shares["run"].lease is None


def test_only_the_opening_scan_counts_a_run_that_was_lost_before_the_budget():
    [part] = Budgets().set(after_position=9).parts(snapshot([*spending(10), lost(2)]))
    assert part.stale and not part.history
