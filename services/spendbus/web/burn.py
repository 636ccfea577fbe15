"""How fast each shared budget is being spent, and when it will run out. Pure."""

from collections import Counter
from datetime import UTC, datetime

from msgspec import Struct

from spendbus.policy.catalogue import Catalogue
from spendbus.web.view import View
from spendbus_events.money import to_usd
from spendbus_events.snapshots import BUCKET_S

_LOOK_BACK_S = 3600
_FURTHEST_S = 366 * 24 * 3600


class Burn(Struct, frozen=True):
    usd_per_hour: float = 0.0
    runs_out_at: datetime | None = None
    """Null if, at this rate, the budget lasts until it resets."""


def rates(view: View, catalogue: Catalogue, now_s: float) -> dict[tuple[str, str | None], float]:
    """US dollars an hour for each budget and copy, over the buckets of the last hour."""
    since_s = (int(now_s) - _LOOK_BACK_S) // BUCKET_S * BUCKET_S
    spent: Counter[tuple[str, str | None]] = Counter()
    for label_set, nano_usd in view.recent(since_s).items():
        for budget in catalogue.matching(labels := dict(label_set)):
            spent[budget.name, labels.get(budget.shape.per) if budget.shape.per else None] += nano_usd
    return {key: to_usd(nano_usd) * 3600 / (now_s - since_s) for key, nano_usd in spent.items()}


def burn(usd_per_hour: float, left_usd: float, resets_at: datetime | None, now_s: float) -> Burn:
    if usd_per_hour <= 0 or left_usd <= 0:
        return Burn(max(0, usd_per_hour))
    at_s = now_s + left_usd / usd_per_hour * 3600
    lasts = at_s >= (resets_at.timestamp() if resets_at else now_s + _FURTHEST_S)
    return Burn(usd_per_hour, None if lasts else datetime.fromtimestamp(at_s, UTC))
