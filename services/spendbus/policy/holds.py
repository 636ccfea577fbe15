"""Holds: whether a model call may start. Pure. An estimate only ever delays a call."""

from collections.abc import Collection
from typing import Literal

# docs/how-it-works.md gives the measurements behind these four.
COLD_HOLD_NANO_USD = 400_000_000
WARM_AFTER_CALLS = 5
RECENT_CALLS = 32
MARGIN = 2

Verdict = Literal["go", "wait", "refuse"]


def next_hold_nano_usd(recent_nano_usd: Collection[int]) -> int:
    """What to set aside for a call, given the costs of the last RECENT_CALLS."""
    hold_nano_usd = MARGIN * max(recent_nano_usd, default=0)
    return hold_nano_usd if len(recent_nano_usd) >= WARM_AFTER_CALLS else max(hold_nano_usd, COLD_HOLD_NANO_USD)


def admit(*, spent_nano_usd: int, held_nano_usd: Collection[int], hold_nano_usd: int, limit_nano_usd: int) -> Verdict:
    if spent_nano_usd >= limit_nano_usd:
        return "refuse"
    if not held_nano_usd or spent_nano_usd + sum(held_nano_usd) + hold_nano_usd <= limit_nano_usd:
        return "go"
    return "wait"
