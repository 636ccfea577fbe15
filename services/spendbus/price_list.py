"""Rates, and the list of them in genai-prices. Asking the list costs far more than multiplying, so they are kept."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from spendbus_events.snapshots import BUCKET_S
from spendbus_events.usage import Tokens

_PROBE = 1000
_Terms = tuple[tuple[str, str], ...]


class Rates(NamedTuple):
    """US dollars for a million tokens, for a thousand web searches, and for a call."""

    input: float
    output: float
    cache_read: float
    cache_write_5m: float
    cache_write_1h: float
    web_searches: float
    call: float = 0

    def cost_nano_usd(self, tokens: Tokens) -> int:
        micro_usd = (
            tokens.input * self.input
            + tokens.output * self.output
            + tokens.cache_read * self.cache_read
            + tokens.cache_write_5m * self.cache_write_5m
            + tokens.cache_write_1h * self.cache_write_1h
            + tokens.web_searches * self.web_searches * 1000
        )
        return round(micro_usd * 1000 + self.call * 1e9)


def listed(
    model: str, context: int, at_s: float, provider: str | None, terms: Mapping[str, str] | None
) -> Rates | None:
    """The rates for a call with this many tokens of context, or None for a model that is not listed."""
    for start, rates in _tiers(
        model, provider, int(at_s) // BUCKET_S * BUCKET_S, tuple(terms.items()) if terms else ()
    ):
        if context > start or not start:
            return rates
    return None


_tiers_by_card: dict[object, list[tuple[int, Rates]]] = {}


@lru_cache(16384)
def _tiers(model: str, provider: str | None, at_s: int, terms: _Terms) -> list[tuple[int, Rates]]:
    """The rates above each size of context, largest first."""
    if not (listing := _listing(model, provider)):
        return []
    card = listing.get_prices(datetime.fromtimestamp(at_s, UTC), dict(terms) or None)
    key = repr(card) if terms else id(card)  # Only a variant's card is made anew each time.
    if key not in _tiers_by_card:
        starts = {tier.start for rate in vars(card).values() for tier in getattr(rate, "tiers", ())}
        _tiers_by_card[key] = [(start, _rates_above(start, card)) for start in sorted({0, *starts}, reverse=True)]
    return _tiers_by_card[key]


@lru_cache(1024)
def _listing(model: str, provider: str | None) -> Any:
    import genai_prices  # A tenth of a second, which a run that its runtime prices never pays.

    if provider is None and "anthropic." in model:
        provider = "aws"  # Bedrock's ids, which genai-prices would look for at Anthropic.
    elif provider is None and "/" in model:
        provider, model = model.split("/", 1)
    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider).model
    except LookupError:
        return None


def _rates_above(start: int, card: Any) -> Rates:
    """Found by asking, since a card may leave a rate to follow from another."""
    base = Tokens(input=start + 1)
    base_usd = card.calc_price(as_listed(base))["total_price"]
    rises = [
        card.calc_price(as_listed(base + Tokens(**{kind: _PROBE})))["total_price"] - base_usd
        for kind in Rates._fields[:6]
    ]
    per_million = [float(usd * 10**6 / _PROBE) for usd in rises[:5]]
    return Rates._make([*per_million, float(rises[5]), float(base_usd - rises[0] * base.input / _PROBE)])


def as_listed(tokens: Tokens) -> Any:
    """genai-prices counts cached tokens as a part of the input."""
    import genai_prices

    return genai_prices.Usage(
        input_tokens=tokens.context,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_5m_tokens=tokens.cache_write_5m,
        cache_write_1h_tokens=tokens.cache_write_1h,
        web_searches=tokens.web_searches,
    )
