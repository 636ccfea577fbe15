import json

import pytest

from spendbus.ledger.fold import fold
from spendbus.ledger.intake import take_in
from spendbus.policy.ladder import decide
from spendbus_events import codec, money, subjects
from tests.unit.given import CENT, NOON, abort_requested, ended, lost, reported, run_of, started, usage

EVENT = reported(2, usage(25))


def changed(**fields):
    return json.dumps(json.loads(codec.encode(EVENT)) | fields).encode()


def test_events_are_cloudevents_that_survive_the_wire():
    events = [*run_of(usage(50), usage(120)), ended(4), lost(3), abort_requested("ann")]
    for event in [*events, *decide(fold(events))]:
        wire = json.loads(codec.encode(event))
        assert wire["specversion"] == "1.0"
        assert wire["type"].endswith(".v1")
        assert codec.decode(codec.encode(event)) == event


def test_unknown_fields_are_skipped():
    data = json.loads(codec.encode(EVENT.data)) | {"colour": [1]}
    assert codec.decode(changed(traceparent="00", data=data)) == EVENT


def test_an_unknown_type_is_skipped_and_leaves_no_gap():
    snapshot = fold([started(), codec.decode(changed(type="spendbus.run.usage.v9")), reported(3, usage(5, "b"))])
    assert (snapshot.total_nano_usd, snapshot.gaps) == (5 * CENT, [])


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        codec.encode(EVENT)[:-5],
        changed(seq=0),
        changed(time="2026-03-01T12:00:00"),
        changed(data={"cost_nano_usd": -1}),
        changed(data={"cost_nano_usd": 0.25}),
    ],
    ids=["empty", "not text", "no object", "cut", "seq 0", "no time zone", "negative cost", "float cost"],
)
def test_what_is_not_an_event_is_undecodable(data):
    with pytest.raises(codec.Undecodable):
        codec.decode(data)


@pytest.mark.parametrize("fields", [{"subject": "another"}, {"subject": "a.b"}, {"time": "2026-03-03T12:00:00Z"}])
def test_intake_sets_aside_an_event_in_the_wrong_place_or_time(fields):
    assert take_in(subjects.of(EVENT), changed(), NOON.timestamp()) == EVENT
    with pytest.raises(codec.Undecodable):
        take_in(subjects.of(EVENT), changed(**fields), NOON.timestamp())


def test_the_partition_is_the_crc32_of_the_run_id():
    assert subjects.history("123456789", "run") == f"spendbus.v1.events.{0xCBF43926 % 8}.run.123456789"


def test_money_is_exact_and_a_share_rounds_up():
    assert money.to_nano_usd(1.15) == 1_150_000_000
    assert money.percent_of(3, 50) == 2
    assert [money.dollars(each) for each in (0, 12_300_000, 1234 * 10**9)] == ["$0.00", "$0.0123", "$1,234.00"]
