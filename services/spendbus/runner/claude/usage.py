"""The CLI's true totals, and what they have risen by. Its messages cannot give these: see docs/how-it-works.md."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from spendbus.prices import Cost, Prices
from spendbus_events.money import to_nano_usd
from spendbus_events.usage import Tokens


class ModelUsage(Struct, frozen=True, rename="camel"):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    cost_usd: float = field(name="costUSD")
    cost_basis: str = "list"
    one_hour_tokens: int = field(default=0, name="cacheCreationEphemeral1hInputTokens")
    thinking_tokens: int = 0
    web_search_requests: int = 0
    provider: str | None = None

    @property
    def tokens(self) -> Tokens:
        return Tokens(
            input=self.input_tokens,
            output=self.output_tokens,
            reasoning=self.thinking_tokens,
            cache_read=self.cache_read_input_tokens,
            cache_write_5m=self.cache_creation_input_tokens - self.one_hour_tokens,
            cache_write_1h=self.one_hour_tokens,
            web_searches=self.web_search_requests,
        )


Totals = dict[str, ModelUsage]


class Rise(NamedTuple):
    model: str
    tokens: Tokens
    cost: Cost
    provider: str | None


def totals_in(answer: dict[str, Any]) -> Totals:
    return msgspec.convert(answer["session"]["model_usage"], Totals)


def provider_name(name: str | None) -> str | None:
    return "anthropic" if name == "firstParty" else name


def rises(before: Totals, now: Totals, prices: Prices) -> Iterator[Rise]:
    for model, usage in now.items():
        earlier = before.get(model)
        if usage == earlier:
            continue
        tokens, nano_usd = usage.tokens, to_nano_usd(usage.cost_usd)
        # Totals fall only when /clear has reset them, and then all of the new figure is a rise.
        if earlier and usage.output_tokens >= earlier.output_tokens and tokens.context >= earlier.tokens.context:
            tokens = tokens.beyond(earlier.tokens)
            nano_usd = max(0, nano_usd - to_nano_usd(earlier.cost_usd))
        cost = prices.cost(
            model,
            tokens,
            # For a model that it does not know, the CLI's figure is a guess at Opus rates.
            reported_nano_usd=None if usage.cost_basis == "unknown" else nano_usd,
            contracted=usage.cost_basis != "list",
        )
        yield Rise(model, tokens, cost, provider_name(usage.provider))
