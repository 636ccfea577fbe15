import pytest

from spendbus.cli.run import _sum_up
from spendbus.ledger.fold import fold
from spendbus.outcome import outcome_of
from tests.unit.given import ended, run_of, usage


@pytest.mark.parametrize(
    ("state", "cents", "words"),
    [("completed", 10, "completed"), ("completed", 100, "wrapped up when told to"), ("interrupted", 10, "interrupted")],
)
def test_the_last_line_says_how_the_run_ended(capsys, state, cents, words):
    _sum_up(outcome_of(fold([*run_of(usage(cents)), ended(3, state)]), None))
    assert capsys.readouterr().err.startswith(f"spendbus: {words} (")
