import re

import pytest

from spendbus.ledger.fold import fold
from spendbus.policy.ladder import decide
from tests.unit.given import abort_requested, names, run_of, usage


@pytest.mark.parametrize(
    ("totals", "decisions"),
    [
        ([49], []),
        ([50, 75, 90, 100, 120], ["info", "warning", "critical", "exhausted", "budget_exceeded"]),
        ([97, 110], ["critical", "exhausted"]),
        ([100, 114], ["exhausted"]),
        ([115, 200], ["budget_exceeded"]),
        ([50, 10, 60], ["info"]),
        ([90, 10, 75], ["critical"]),
    ],
)
def test_totals_on_a_budget_of_one_dollar(totals, decisions):
    assert names(decide(fold(run_of(*map(usage, totals))))) == decisions


def test_the_text_names_level_percentage_and_tool_but_no_amount():
    notices = decide(fold(run_of(*map(usage, (370, 555, 666, 740)), budget_cents=740)))
    for notice, percent in zip(notices, (50, 75, 90, 100), strict=True):
        assert notice.data.level.upper() in notice.data.text
        assert "task_update" in notice.data.text
        assert re.findall(r"[$\d%]+", notice.data.text) == [f"{percent}%"]


def test_an_unpriced_model_is_named_once_and_priced_spend_stays_enforced():
    decisions = decide(fold(run_of(usage(1), usage(None, "x", "unknown"), usage(None, "y", "unknown"), usage(115))))
    assert names(decisions) == ["inactive", "budget_exceeded"]
    assert decisions[0].data.model == "x"


@pytest.mark.parametrize(
    ("events", "decisions"),
    [
        (run_of(usage(None, source=None)), []),
        (run_of(usage(None, source="unknown"), on_unpriced="stop"), ["inactive", "unpriced_model"]),
        (run_of(usage(200), origin="imported"), []),
        (
            run_of(usage(20), usage(100), thresholds_percent=(10, 20, 30, 40), grace_percent=0),
            ["warning", "budget_exceeded"],
        ),
    ],
    ids=["unsettled", "stop on unpriced", "imported", "own thresholds"],
)
def test_other_limits(events, decisions):
    assert names(decide(fold(events))) == decisions


def test_an_observed_run_is_stopped_only_by_the_first_operator():
    events = [*run_of(usage(200), observe=True), abort_requested("ann", minute=2), abort_requested("bo", minute=1)]
    assert [(each.data.observe, each.data.by) for each in decide(fold(events))] == [(True, None), (False, "bo")]
