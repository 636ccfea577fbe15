from spendbus.ledger.fold import fold
from spendbus.web.counts import SPEND, Counts
from tests.unit.given import CENT, NOON, ended, run_of, usage

RUN = fold([*run_of(usage(10)), ended(3)])


def spent(counts):
    return counts.labels.bounded()[""][SPEND]


def test_a_run_that_is_forgotten_is_not_counted_again():
    counts = Counts(NOON.timestamp() - 1)
    counts.take_run(RUN)
    counts.forget_before(NOON.timestamp() + 1)
    counts.take_run(RUN)
    assert (spent(counts), counts.runs) == (10 * CENT, {})


def test_an_old_run_is_counted_once_and_takes_no_memory():
    counts = Counts(NOON.timestamp() + 1)
    for first_reading in (False, True, False):
        counts.take_run(RUN, first_reading=first_reading)
    assert (spent(counts), counts.runs) == (10 * CENT, {})
