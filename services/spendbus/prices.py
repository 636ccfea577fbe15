"""What tokens cost: the user's own prices, else the runtime's figure, else the list in genai-prices."""

import tomllib
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from spendbus.errors import SettingsError
from spendbus_events.money import to_nano_usd
from spendbus_events.usage import CostSource, Tokens

Rate = Annotated[float, Meta(ge=0, le=1_000_000)]


class Cost(NamedTuple):
    nano_usd: int | None
    source: CostSource


class ModelPrice(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens, and for a thousand web searches. Or the name of a model to price it as."""

    alias: str | None = None
    input: Rate | None = None
    output: Rate | None = None
    cache_read: Rate | None = None
    cache_write_5m: Rate | None = None
    cache_write_1h: Rate | None = None
    web_searches: Rate | None = None

    def __post_init__(self) -> None:
        has_rates = any(rate is not None for rate in msgspec.structs.astuple(self)[1:])
        if has_rates if self.alias else None in (self.input, self.output):
            raise ValueError("give a model either an alias, or rates that include input and output")

    def cost_nano_usd(self, tokens: Tokens) -> int:
        def cached(rate: float | None, times_input: float) -> float:
            return (self.input or 0) * times_input if rate is None else rate

        micro_usd = (
            tokens.input * (self.input or 0)
            + tokens.output * (self.output or 0)
            + tokens.cache_read * cached(self.cache_read, 0.1)
            + tokens.cache_write_5m * cached(self.cache_write_5m, 1.25)
            + tokens.cache_write_1h * cached(self.cache_write_1h, 2)
            + tokens.web_searches * (10 if self.web_searches is None else self.web_searches) * 1000
        )
        return round(micro_usd * 1000)


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """A prices file. The discount is off list prices, never off a rate that the user gave here or to the runtime."""

    discount_percent: Annotated[float, Meta(ge=0, lt=100)] = 0
    models: dict[str, ModelPrice] = {}

    @classmethod
    def load(cls, path: Path) -> "Prices":
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            _check_each_model(table.get("models"))
            prices = msgspec.convert(table, cls)
        except (OSError, ValueError, RecursionError) as error:
            raise SettingsError(f"the prices file {str(path)!r} cannot be used: {error}") from error
        prices = cls(prices.discount_percent, {_plain(name): price for name, price in prices.models.items()})
        for name, price in prices.models.items():
            if prices.cost(name, Tokens()).nano_usd is None:
                raise SettingsError(f"in {str(path)!r}, {name!r} is an alias of {price.alias!r}, which has no price")
        return prices

    def cost(
        self,
        model: str,
        tokens: Tokens,
        *,
        reported_nano_usd: int | None = None,
        contracted: bool = False,
        provider: str | None = None,
        at: datetime | None = None,
        terms: Mapping[str, str] | None = None,
    ) -> Cost:
        """One call's cost. `reported_nano_usd` is the runtime's figure, at list prices unless `contracted`."""
        model = _plain(model)
        own = self.models.get(model)
        if own and own.alias:
            model, reported_nano_usd, provider = _plain(own.alias), None, None
            own = self.models.get(model)
        if own and not own.alias:
            return Cost(own.cost_nano_usd(tokens), "estimated")
        if reported_nano_usd is not None:
            return Cost(reported_nano_usd if contracted else self._discounted(reported_nano_usd), "provider")
        listed_nano_usd = _list_cost_nano_usd(model, tokens, provider, at, terms)
        if listed_nano_usd is None:
            return Cost(None, "unknown")
        return Cost(self._discounted(listed_nano_usd), "estimated")

    def cost_again_nano_usd(self, model: str, tokens: Tokens, provider: str | None) -> int | None:
        """The cost of many calls' tokens, or None where this file changes nothing or knows no price.

        The calls' sizes are not kept, so list prices are those of a short context.
        """
        own = self.models.get(_plain(model))
        if not own and not self.discount_percent:
            return None
        if own and own.alias:
            model, provider, own = own.alias, None, self.models.get(_plain(own.alias))
        if own and not own.alias:
            return own.cost_nano_usd(tokens)
        listed = _short_context_rates(_plain(model), provider) or _short_context_rates(_plain(model), None)
        return self._discounted(listed.cost_nano_usd(tokens)) if listed else None

    def names(self, model: str) -> bool:
        """Whether the file gives this model rates or an alias."""
        return _plain(model) in self.models

    def cost_of_calls_nano_usd(
        self, model: str, tokens: Tokens, at_s: int, *, context: int = 0, fast: bool = False
    ) -> int | None:
        """The cost of the summed tokens of calls made at one time, each with a context of about `context`."""
        model = _plain(model)
        own = self.models.get(model)
        if own and own.alias:
            own = self.models.get(model := _plain(own.alias))
        if own and not own.alias:
            return own.cost_nano_usd(tokens)
        for start, rates in _tiers(model, at_s, fast):
            if context > start or not start:
                return self._discounted(rates.cost_nano_usd(tokens))
        return None

    def _discounted(self, nano_usd: int) -> int:
        return nano_usd - round(nano_usd * self.discount_percent / 100)


def _check_each_model(models: object) -> None:
    """msgspec's own message would not say which model is wrong."""
    if isinstance(models, dict):
        for name, price in models.items():
            try:
                msgspec.convert(price, ModelPrice)
            except msgspec.ValidationError as error:
                nested = isinstance(price, dict) and any(isinstance(value, dict) for value in price.values())
                hint = '; a name with a dot needs quotes, as in [models."gpt-4.1"]' if nested else ""
                raise ValueError(f"model {name!r}: {error}{hint}") from error


def _plain(model: str) -> str:
    return model.lower().removesuffix("[1m]")


@lru_cache(1024)
def _short_context_rates(model: str, provider: str | None) -> ModelPrice | None:
    rates: dict[str, Any] = {}
    for kind in ModelPrice.__struct_fields__[1:]:
        if (nano_usd := _list_cost_nano_usd(model, Tokens(**{kind: 1000}), provider, None, None)) is None:
            return None
        rates[kind] = nano_usd / (1e9 if kind == "web_searches" else 1e6)
    return ModelPrice(**rates)


_Tiers = list[tuple[int, ModelPrice]]
_known_tiers: dict[tuple[str, object], _Tiers] = {}


@lru_cache(1024)
def _listing(model: str) -> Any:
    priced = _list_price(model, Tokens(), None, None, None)
    return priced and priced.model


@lru_cache(16384)
def _tiers(model: str, at_s: int, fast: bool) -> _Tiers:
    """The list's rates above each size of context, largest first. Asking it costs far more than multiplying."""
    if not (listing := _listing(model)):
        return []
    at, terms = datetime.fromtimestamp(at_s, UTC), {"speed": "fast"} if fast else None
    card = listing.get_prices(at, terms)
    key = (model, repr(card) if fast else id(card))  # Only a variant's card is made anew each time.
    if key not in _known_tiers:
        starts = {tier.start for rate in vars(card).values() for tier in getattr(rate, "tiers", ())}
        _known_tiers[key] = [(start, _rates_above(start, model, at, terms)) for start in sorted({0, *starts})[::-1]]
    return _known_tiers[key]


def _rates_above(start: int, model: str, at: datetime, terms: Mapping[str, str] | None) -> ModelPrice:
    base = Tokens(input=start + 1)
    base_nano_usd = _list_cost_nano_usd(model, base, None, at, terms) or 0
    rates: dict[str, Any] = {}
    for kind in ModelPrice.__struct_fields__[1:]:
        nano_usd = _list_cost_nano_usd(model, base + Tokens(**{kind: 1000}), None, at, terms) or 0
        rates[kind] = (nano_usd - base_nano_usd) / (1e9 if kind == "web_searches" else 1e6)
    return ModelPrice(**rates)


def _list_cost_nano_usd(
    model: str, tokens: Tokens, provider: str | None, at: datetime | None, terms: Mapping[str, str] | None
) -> int | None:
    price = _list_price(model, tokens, provider, at, terms)
    return None if price is None else to_nano_usd(float(price.total_price))


def _list_price(
    model: str, tokens: Tokens, provider: str | None, at: datetime | None, terms: Mapping[str, str] | None
) -> Any:
    import genai_prices  # A tenth of a second, which a run that its runtime prices never pays.

    if provider is None and "anthropic." in model:
        provider = "aws"  # Bedrock's ids, which genai-prices would look for at Anthropic.
    elif provider is None and "/" in model:
        provider, model = model.split("/", 1)
    usage = genai_prices.Usage(
        input_tokens=tokens.context,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_5m_tokens=tokens.cache_write_5m,
        cache_write_1h_tokens=tokens.cache_write_1h,
        web_searches=tokens.web_searches,
    )
    try:
        return genai_prices.calc_price(
            usage, model, provider_id=provider, genai_request_timestamp=at, price_context=terms
        )
    except LookupError:
        return None
