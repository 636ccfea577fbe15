"""What a session's calls cost. Pure.

A call is counted from the provider's own stream, when that ends. OpenCode's session totals come later, and add only
what the stream did not show.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from spendbus.prices import ModelPrice
from spendbus.runner.opencode.wire import Rates, Session
from spendbus.runner.provider_usage import read_usage
from spendbus_events.money import to_nano_usd
from spendbus_events.usage import Tokens

_ROUNDING_NANO_USD = 1000


class Stream:
    """The usage in one response. Later lines update earlier ones."""

    def __init__(self) -> None:
        self._usage: dict[str, Any] = {}
        self.whole = False
        """False while all that it has shown is the opening placeholder."""

    def add(self, line: str) -> None:
        with suppress(msgspec.DecodeError):
            chunk = msgspec.json.decode(line.removeprefix("data:"), type=dict[str, Any])
            holder = chunk.get("message") or chunk.get("response") or chunk
            usage = isinstance(holder, dict) and (holder.get("usage") or holder.get("usageMetadata"))
            if isinstance(usage, dict):
                self._usage |= {name: value for name, value in usage.items() if value is not None}
                self.whole = chunk.get("type") != "message_start"

    @property
    def tokens(self) -> Tokens | None:
        with suppress(ValueError):
            return read_usage(self._usage)[0]
        return None


def cost_nano_usd(card: Sequence[Rates], tokens: Tokens, *, as_opencode: bool = False) -> int | None:
    """At OpenCode's rates for the model, or None if it has none.

    OpenCode itself charges 1-hour cache writes at the 5-minute rate, and nothing for the provider's web searches.
    """
    if not card:
        return None
    rates = max(card, key=lambda each: (each.tier.size < tokens.context, each.tier.size))
    price = ModelPrice(
        input=rates.input,
        output=rates.output,
        cache_read=rates.cache.read,
        cache_write_5m=rates.cache.write,
        cache_write_1h=rates.cache.write if as_opencode else None,
        web_searches=0 if as_opencode or not rates.input else None,
    )
    return price.rates.cost_nano_usd(tokens)


class Tally:
    """How much of one session's totals has been counted."""

    def __init__(self) -> None:
        self._tokens = Tokens()
        self._nano_usd = 0

    def add(self, tokens: Tokens, card: Sequence[Rates]) -> None:
        self._tokens += replace(tokens, cache_write_5m=tokens.cache_write, cache_write_1h=0)
        self._nano_usd += cost_nano_usd(card, tokens, as_opencode=True) or 0

    def take_surplus(self, session: Session) -> tuple[Tokens, int] | None:
        total = session.tokens.tokens
        more = total.beyond(self._tokens)
        nano_usd = to_nano_usd(session.cost) - self._nano_usd
        if total.context <= self._tokens.context and not more.output:  # The same tokens, perhaps under other headings.
            if nano_usd <= _ROUNDING_NANO_USD:
                return None
            more = Tokens()
        nano_usd = max(0, nano_usd)
        self._tokens += more
        self._nano_usd += nano_usd
        return more, nano_usd
