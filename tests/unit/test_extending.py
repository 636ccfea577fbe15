from spendbus.ledger.extending import extend, news_for
from spendbus.ledger.fold import fold
from tests.unit.given import abort_requested, run_of, usage

START, CHEAP, DEAR = run_of(usage(10), usage(500))


def stored(*events, position):
    snapshot = fold(events)
    snapshot.position = position
    return snapshot


def test_a_redelivered_event_is_no_news_and_an_abort_always_is():
    abort = abort_requested("ann")
    assert news_for(stored(START, CHEAP, position=5), {3: abort, 5: CHEAP}) == [(3, abort)]


def test_a_gap_or_a_repeat_needs_the_history():
    assert news_for(stored(START, position=1), {3: DEAR}) is None
    assert news_for(stored(START, CHEAP, position=2), {3: CHEAP}) is None


def test_an_event_that_overtook_the_one_before_it_is_folded():
    snapshot = stored(START, CHEAP, position=3)
    assert extend(snapshot, news_for(snapshot, {2: DEAR})) == stored(START, CHEAP, DEAR, position=3)
