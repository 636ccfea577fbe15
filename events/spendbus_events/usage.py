"""What a run has used of one model."""

from typing import Literal

from msgspec.structs import astuple

from spendbus_events.envelope import Count, Data, Name
from spendbus_events.money import NanoUsd

CostSource = Literal["provider", "estimated", "unknown"]


class Tokens(Data, frozen=True):
    """Counts that do not overlap, except that `reasoning` is a part of `output`."""

    input: Count = 0
    output: Count = 0
    reasoning: Count = 0
    cache_read: Count = 0
    cache_write_5m: Count = 0
    cache_write_1h: Count = 0
    web_searches: Count = 0

    @property
    def cache_write(self) -> int:
        return self.cache_write_5m + self.cache_write_1h

    @property
    def context(self) -> int:
        """All input, cached or not."""
        return self.input + self.cache_read + self.cache_write

    def __add__(self, other: "Tokens") -> "Tokens":
        return self._plus(other, 1)

    def __sub__(self, other: "Tokens") -> "Tokens":
        return self._plus(other, -1)

    def beyond(self, other: "Tokens") -> "Tokens":
        """The difference, with no count below 0."""
        return Tokens(*(max(0, count) for count in astuple(self - other)))

    def _plus(self, other: "Tokens", sign: int) -> "Tokens":
        return Tokens(
            self.input + sign * other.input,
            self.output + sign * other.output,
            self.reasoning + sign * other.reasoning,
            self.cache_read + sign * other.cache_read,
            self.cache_write_5m + sign * other.cache_write_5m,
            self.cache_write_1h + sign * other.cache_write_1h,
            self.web_searches + sign * other.web_searches,
        )


class Usage(Data, frozen=True, kw_only=True):
    """Cumulative for one key within its run. With no cost and no source, it is not settled yet."""

    requested_model: Name | None = None
    returned_model: Name | None = None
    model_key: Name | None = None
    provider: Name | None = None
    agent: Name | None = None
    tokens: Tokens = Tokens()
    cost_nano_usd: NanoUsd | None = None
    cost_source: CostSource | None = None
    final: bool = False
    incomplete: bool = False

    @property
    def key(self) -> str:
        return self.model_key or self.returned_model or self.requested_model or ""

    @property
    def model(self) -> str:
        return self.returned_model or self.requested_model or self.model_key or ""

    @property
    def known_cost_nano_usd(self) -> int | None:
        return None if self.cost_source == "unknown" else self.cost_nano_usd
