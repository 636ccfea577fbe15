"""What tokens cost: the user's own prices, else the runtime's figure, else the list in genai-prices."""

import time
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from spendbus.errors import SettingsError
from spendbus.price_list import Rates, listed
from spendbus_events.usage import CostSource, Tokens

Rate = Annotated[float, Meta(ge=0, le=1_000_000)]


class Cost(NamedTuple):
    nano_usd: int | None
    source: CostSource


UNPRICED = Cost(None, "unknown")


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

    @property
    def rates(self) -> Rates:
        input_rate = self.input or 0

        def given(rate: float | None, default: float) -> float:
            return default if rate is None else rate

        return Rates(
            input_rate,
            self.output or 0,
            given(self.cache_read, 0.1 * input_rate),
            given(self.cache_write_5m, 1.25 * input_rate),
            given(self.cache_write_1h, 2 * input_rate),
            given(self.web_searches, 10),
        )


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
        prices = cls(prices.discount_percent, {plain_name(name): price for name, price in prices.models.items()})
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
        at_s: float | None = None,
        terms: Mapping[str, str] | None = None,
        context: int | None = None,
    ) -> Cost:
        """`reported_nano_usd` is the runtime's figure, at list prices unless `contracted`.

        The tokens are one call's, unless `context` gives the size of each of the calls that they add up.
        """
        model = plain_name(model)
        own = self.models.get(model)
        if own and own.alias:
            model, reported_nano_usd, provider = plain_name(own.alias), None, None
            own = self.models.get(model)
        if own and not own.alias:
            return Cost(own.rates.cost_nano_usd(tokens), "estimated")
        if reported_nano_usd is not None:
            return Cost(reported_nano_usd if contracted else self._discounted(reported_nano_usd), "provider")
        rates = listed(model, tokens.context if context is None else context, at_s or time.time(), provider, terms)
        return Cost(self._discounted(rates.cost_nano_usd(tokens)), "estimated") if rates else UNPRICED

    def names(self, model: str) -> bool:
        """Whether the file gives this model rates or an alias."""
        return plain_name(model) in self.models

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


def plain_name(model: str) -> str:
    return model.lower().removesuffix("[1m]")
