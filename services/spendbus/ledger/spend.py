"""When a run spent what: the rises between its snapshot's buckets. Pure."""

from collections.abc import Iterator

from spendbus_events.snapshots import Entry
from spendbus_events.usage import Tokens


def cost_rises(entry: Entry) -> Iterator[tuple[int, int]]:
    """Each bucket's start, and the priced spend in it."""
    before_nano_usd = 0
    for bucket in entry.earlier:
        yield bucket.start_s, bucket.cost_nano_usd - before_nano_usd
        before_nano_usd = bucket.cost_nano_usd
    yield entry.bucket_start_s, (entry.usage.known_cost_nano_usd or 0) - before_nano_usd


def token_rises(entry: Entry) -> Iterator[Tokens]:
    """In the order of `cost_rises`."""
    before = Tokens()
    for bucket in entry.earlier:
        yield (now := Tokens(*bucket.tokens)) - before
        before = now
    yield entry.usage.tokens - before
