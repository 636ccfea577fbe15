import pytest

from spendbus import SettingsError
from spendbus.prices import Prices
from spendbus_events.usage import Tokens

USD = 10**9
TOKENS = Tokens(input=100_000, output=100_000)
FILE = """\
discount_percent = 10

[models.House-Model]
input = 10
output = 20

[models.nickname]
alias = "house-model"

[models.gateway]
alias = "claude-haiku-4-5"
"""


@pytest.fixture
def load(tmp_path):
    def from_text(text, **how):
        path = tmp_path / "prices.toml"
        path.write_text(text, **how)
        return Prices.load(path)

    return from_text


@pytest.mark.parametrize(
    ("model", "given", "cost"),
    [
        ("house-model", {}, (3 * USD, "estimated")),
        ("HOUSE-MODEL[1m]", {"reported_nano_usd": USD}, (3 * USD, "estimated")),
        ("nickname", {}, (3 * USD, "estimated")),
        ("gateway", {"reported_nano_usd": USD}, (540_000_000, "estimated")),
        ("claude-haiku-4-5", {}, (540_000_000, "estimated")),
        ("anthropic/claude-haiku-4-5", {}, (540_000_000, "estimated")),
        ("claude-haiku-4-5", {"reported_nano_usd": USD}, (900_000_000, "provider")),
        ("claude-haiku-4-5", {"reported_nano_usd": USD, "contracted": True}, (USD, "provider")),
        ("mystery", {}, (None, "unknown")),
        ("nobody/mystery", {}, (None, "unknown")),
    ],
)
def test_own_rates_aliases_and_the_discount(load, model, given, cost):
    assert load(FILE).cost(model, TOKENS, **given) == cost


@pytest.mark.parametrize(
    ("kind", "cents"), [("cache_read", 1), ("cache_write_5m", 12.5), ("cache_write_1h", 20), ("reasoning", 0)]
)
def test_cache_rates_follow_the_input_rate_and_match_the_list(load, kind, cents):
    own = load("[models.m]\ninput = 1\noutput = 5")
    for model in ("m", "claude-haiku-4-5"):
        assert own.cost(model, Tokens(**{"output": 100_000, kind: 100_000})).nano_usd == (50 + cents) * 10**7


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(FILE, encoding="utf-8-sig", newline="\r\n") == load(FILE)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("discount = 10", "discount"),
        ("discount_percent = 100", "discount_percent"),
        ("[models.m]\ninput = 1", "model 'm'.*input and output"),
        ("[models.glm-4.5]\ninput = 1\noutput = 1", "needs quotes"),
        ("[models.m]\ninput = nan\noutput = 1", "input"),
        ("[models.m]\ninput = 1,5\noutput = 1", "line 2"),
        ('[models.m]\nalias = "n"\ninput = 1\noutput = 1', "either an alias"),
        ('[models.m]\nalias = "mystery"', "'mystery'"),
        ('[models.m]\nalias = "n"\n[models.n]\nalias = "m"', "no price"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, text, named):
    with pytest.raises(SettingsError, match=f"prices.toml.*{named}"):
        load(text)
