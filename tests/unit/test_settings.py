import pytest

from spendbus import SettingsError
from spendbus.cli.selection import Filters
from spendbus.settings import parse_labels, run_settings


@pytest.fixture
def settings_with(monkeypatch):
    def read(variables, **arguments):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return run_settings(**arguments)

    return read


@pytest.mark.parametrize(
    ("variables", "arguments", "budget_usd", "ceiling_usd"),
    [
        ({}, {}, 5, None),
        ({"AGENT_BUDGET_USD": "", "AGENT_MAX_BUDGET_USD": " "}, {}, 5, None),
        ({"AGENT_BUDGET_USD": "2"}, {}, 2, None),
        ({"AGENT_BUDGET_USD": "2"}, {"budget_usd": 3}, 3, None),
        ({"AGENT_MAX_BUDGET_USD": "7"}, {}, 7, 7),
        ({"AGENT_MAX_BUDGET_USD": "7", "AGENT_BUDGET_USD": "2"}, {"max_budget_usd": 8}, 2, 8),
    ],
)
def test_argument_over_environment_over_default(settings_with, variables, arguments, budget_usd, ceiling_usd):
    settings = settings_with(variables, **arguments)
    assert (settings.limits.budget_nano_usd, settings.sdk_ceiling_usd) == (budget_usd * 10**9, ceiling_usd)


def test_timeouts(settings_with):
    assert settings_with({}).timeout_s == 3600
    assert settings_with({"AGENT_TIMEOUT_MS": "1500"}).timeout_s == 1.5
    assert settings_with({}, timeout_s=9).timeout_s == 9


def test_labels_merge(settings_with):
    settings = settings_with({"SPENDBUS_LABELS": "team=web, query=a=b,"}, labels={"team": "api"})
    assert settings.labels == {"team": "api", "query": "a=b"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, value)
            for name in ("AGENT_BUDGET_USD", "AGENT_MAX_BUDGET_USD", "AGENT_TIMEOUT_MS")
            for value in ("0", "-1", "nan", "inf", "1,5")
        ),
        ("SPENDBUS_LABELS", "team"),
        ("SPENDBUS_ON_UNPRICED", "maybe"),
        ("SPENDBUS_NATS_CREDS", "without-a-url.nk"),
    ],
)
def test_a_bad_variable_is_refused_by_name(settings_with, name, value):
    with pytest.raises(SettingsError, match=name):
        settings_with({name: value})


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"budget_usd": 0}, "budget"),
        ({"budget_usd": True}, "budget"),
        ({"timeout_s": 0}, "timeout"),
        ({"labels": {"a b": "c"}}, "'a b'"),
        ({"labels": {"team": 1}}, "team"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, named):
    with pytest.raises(SettingsError, match=named):
        run_settings(**arguments)


def test_a_misspelt_argument_is_not_ignored():
    with pytest.raises(TypeError, match="'budget'"):
        run_settings(budget=1)


def test_labels_with_commas_between_are_several():
    assert parse_labels("--label", ["user=a, team=b", "note=x,y"]) == {"user": "a", "team": "b", "note": "x,y"}


@pytest.mark.parametrize("text", ["1m", "12M"])
def test_minutes_are_not_taken_for_months(text):
    with pytest.raises(SettingsError, match="minutes or months"):
        _ = Filters(since=text).selection
