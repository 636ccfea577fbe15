"""Spend as reports see it, whether it comes from the bus or from another tool's logs. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from spendbus.ledger.spend import cost_rises, token_rises
from spendbus_events.snapshots import BUCKET_S, Snapshot
from spendbus_events.usage import Tokens


class Spend(Struct, gc=False):
    """What one run used of one model in one 15-minute bucket."""

    run_id: str
    bucket_start_s: int
    model: str
    tokens: Tokens
    cost_nano_usd: int | None
    """None for a model with no price."""
    provider: str | None = None
    labels: Mapping[str, str] = {}
    recorded_nano_usd: int | None = None
    """The runtime's own figure, where there is one."""
    estimated: bool = False
    incomplete: bool = False
    subscription: bool = False


@dataclass(frozen=True)
class Selection:
    """Which spend a command is about. The times are on bucket boundaries, and `until_s` is not included."""

    since_s: int | None = None
    until_s: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    run_ids: frozenset[str] = frozenset()

    def has_run(self, run_id: str, labels: Mapping[str, str]) -> bool:
        return self.labels.items() <= labels.items() and (not self.run_ids or run_id in self.run_ids)

    def has_time(self, at_s: float) -> bool:
        return (self.since_s is None or self.since_s <= at_s) and (self.until_s is None or at_s < self.until_s)

    def has(self, spend: Spend) -> bool:
        return self.has_time(spend.bucket_start_s) and self.has_run(spend.run_id, spend.labels)

    def touches(self, run: Snapshot) -> bool:
        """Whether any of the run's life is in it."""
        starts_in_time = self.until_s is None or run.started_at.timestamp() < self.until_s
        ends_in_time = self.since_s is None or run.updated_at.timestamp() >= self.since_s
        return starts_in_time and ends_in_time and self.has_run(run.run_id, run.start.labels if run.start else {})


def bucket_of(at_s: float) -> int:
    return int(at_s) // BUCKET_S * BUCKET_S


def spend_of(run: Snapshot) -> Iterator[Spend]:
    start, incomplete = run.start, run.incomplete
    for entry in run.entries.values():
        usage = entry.usage
        for (at_s, nano_usd), tokens in zip(cost_rises(entry), token_rises(entry), strict=True):
            if nano_usd or tokens != _NO_TOKENS or (incomplete and not entry.earlier):
                yield Spend(
                    run.run_id,
                    at_s,
                    usage.model,
                    tokens,
                    None if usage.cost_source == "unknown" else nano_usd,
                    usage.provider or (start.provider if start else None),
                    start.labels if start else {},
                    nano_usd if usage.cost_source == "provider" else None,
                    usage.cost_source == "estimated",
                    incomplete,
                    start is not None and start.billing == "subscription",
                )


_NO_TOKENS = Tokens()
