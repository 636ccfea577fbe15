"""Holds: whether a model call may start. Pure. An estimate only ever delays a call."""

from collections.abc import Collection

from spendbus_events.asks import Verdict

# docs/performance.md gives the measurements behind these.
COLD_HOLD_NANO_USD = 400_000_000
WARM_AFTER_CALLS = 16
RECENT_CALLS = 32
WIDE_MARGIN = 3
LEAST_MARGIN_PERCENT = 125


def next_hold_nano_usd(recent_nano_usd: Collection[int]) -> int:
    """What to set aside for a call, given the costs of the last RECENT_CALLS."""
    dearest_nano_usd = max(recent_nano_usd, default=0)
    floor_nano_usd = COLD_HOLD_NANO_USD
    if len(recent_nano_usd) >= WARM_AFTER_CALLS:
        # Cheap calls say little about the next one, so they get a wide margin. On dear ones it would only cost time.
        floor_nano_usd = min(floor_nano_usd, WIDE_MARGIN * dearest_nano_usd)
    return max(floor_nano_usd, dearest_nano_usd * LEAST_MARGIN_PERCENT // 100)


def admit(*, spent_nano_usd: int, held_nano_usd: Collection[int], hold_nano_usd: int, limit_nano_usd: int) -> Verdict:
    if spent_nano_usd >= limit_nano_usd:
        return "refuse"
    if not held_nano_usd or spent_nano_usd + sum(held_nano_usd) + hold_nano_usd <= limit_nano_usd:
        return "go"
    return "wait"
