"""A budget that recent successful runs would have fitted in. Pure."""

from collections.abc import Sequence

from msgspec import Struct

from spendbus_events.money import percent_of, to_usd

FEWEST_RUNS = 20
SURE_FROM_RUNS = 100
"""Below this, the 99th percentile is just the dearest run."""
_HEADROOM_PERCENT = 125
_CENT_NANO_USD = 10**7
_BINS = 10


class Bin(Struct, frozen=True):
    up_to_usd: float
    runs: int


class Suggestion(Struct, frozen=True):
    value: str | None
    """Of the label that the runs are grouped by."""
    runs: int
    budget_usd: float | None
    note: str | None
    percentiles_usd: dict[str, float]
    distribution: list[Bin]


def suggest(value: str | None, costs_nano_usd: Sequence[int]) -> Suggestion:
    costs, count = sorted(costs_nano_usd), len(costs_nano_usd)
    if not costs:
        return Suggestion(value, 0, None, f"too few runs to tell: none of the {FEWEST_RUNS} needed", {}, [])
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    at = {name: costs[percent_of(count, percent) - 1] for name, percent in ranks.items()}
    budget_usd: float | None = to_usd(_round_up(percent_of(at["p99"], _HEADROOM_PERCENT)))
    note = None
    if count < FEWEST_RUNS:
        budget_usd, note = None, f"too few runs to tell: {count} of the {FEWEST_RUNS} needed"
    elif count < SURE_FROM_RUNS:
        note = f"with under {SURE_FROM_RUNS} runs, this rests on the dearest one"
    width = _round_up(-(-costs[-1] // _BINS))
    counts = [0] * max(1, -(-costs[-1] // width))
    for cost in costs:
        counts[max(0, cost - 1) // width] += 1
    bins = [Bin(to_usd(width * (index + 1)), runs) for index, runs in enumerate(counts)]
    return Suggestion(value, count, budget_usd, note, {name: to_usd(cost) for name, cost in at.items()}, bins)


def _round_up(nano_usd: int) -> int:
    """To two figures, and to at least a cent."""
    step: int = max(_CENT_NANO_USD, 10 ** (len(str(nano_usd)) - 2))
    return max(1, -(-nano_usd // step)) * step
