"""What a run may spend."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from spendbus_events.money import MAX_USD, NANO_PER_USD, percent_of

Percent = Annotated[int, Meta(ge=1, le=100)]
Limit = Annotated[int, Meta(ge=1, le=MAX_USD * NANO_PER_USD)]
OnUnpriced = Literal["continue", "stop"]


class Limits(Struct, frozen=True, kw_only=True, gc=False):
    """Written out in full, so that an audit does not depend on a release's defaults."""

    budget_nano_usd: Limit = 5 * NANO_PER_USD
    thresholds_percent: tuple[Percent, Percent, Percent, Percent] = (50, 75, 90, 100)
    grace_percent: Annotated[int, Meta(ge=0, le=1000)] = 15
    observe: bool = False
    on_unpriced: OnUnpriced = "continue"

    def __post_init__(self) -> None:
        if list(self.thresholds_percent) != sorted(self.thresholds_percent):
            raise ValueError(f"thresholds_percent must not fall, but is {self.thresholds_percent}")

    @property
    def steps_percent(self) -> tuple[int, ...]:
        """The four thresholds, and then the hard limit."""
        return (*self.thresholds_percent, 100 + self.grace_percent)

    @property
    def steps_nano_usd(self) -> list[int]:
        return [percent_of(self.budget_nano_usd, percent) for percent in self.steps_percent]

    @property
    def hard_nano_usd(self) -> int:
        return percent_of(self.budget_nano_usd, 100 + self.grace_percent)

    def steps_reached(self, nano_usd: int) -> int:
        return sum(step <= nano_usd for step in self.steps_nano_usd)

    def limit_nano_usd(self, *, root: bool) -> int:
        """Subagents stop at the budget itself, which leaves the grace to the root."""
        return self.hard_nano_usd if root else self.budget_nano_usd
