"""A run as the ledger has folded it. Snapshots are a cache: the events are the record."""

from typing import Literal

from msgspec import Struct

from spendbus_events.envelope import Time, Versioned
from spendbus_events.runs import End, EndState, Start
from spendbus_events.usage import Usage

BUCKET_S = 15 * 60

RunState = Literal["running"] | EndState


class Bucket(Struct, array_like=True, frozen=True, gc=False):
    """Where an entry stood when it left a 15-minute UTC bucket. The bucket's spend is the rise from the one before."""

    start_s: int
    cost_nano_usd: int
    tokens: tuple[int, ...]


class Entry(Struct, omit_defaults=True, gc=False):
    usage: Usage
    bucket_start_s: int
    earlier: list[Bucket] = []


class Moment(Struct, frozen=True, omit_defaults=True, gc=False):
    """The point in a run at which something first held."""

    seq: int
    time: Time
    total_nano_usd: int
    name: str | None = None


class Conflict(Struct, frozen=True, gc=False):
    seq: int
    what: str


class Snapshot(Struct, omit_defaults=True, gc=False):
    run_id: str
    started_at: Time
    updated_at: Time
    total_nano_usd: int
    last_seq: int
    position: int = 0
    """The stream sequence of the last numbered event folded."""
    start: Start | None = None
    sessions: list[str] = []
    entries: dict[str, Entry] = {}
    reached: list[Moment] = []
    """One for each of the limits' steps that the total has reached."""
    next_step_nano_usd: int | None = None
    unpriced: Moment | None = None
    """Its name is the model's."""
    abort_request: Moment | None = None
    """Its name is the operator's."""
    shared_notices: list[Moment] = []
    """Those of shared budgets that the root agent was given. Each one's name is its level."""
    state_sha256: str | None = None
    end: End | None = None
    lost_after_seq: int | None = None
    gaps: list[tuple[int, int]] = []
    conflicts: list[Conflict] = []

    @property
    def lost(self) -> bool:
        return self.end is None and self.lost_after_seq is not None and self.lost_after_seq >= self.last_seq

    @property
    def state(self) -> RunState:
        return self.end.state if self.end else "interrupted" if self.lost else "running"

    @property
    def has_known_cost(self) -> bool:
        return any(entry.usage.known_cost_nano_usd is not None for entry in self.entries.values())

    @property
    def unpriced_models(self) -> list[str]:
        return sorted({entry.usage.model for entry in self.entries.values() if entry.usage.cost_source == "unknown"})

    @property
    def incomplete(self) -> bool:
        """Whether the bill may hold more than the total, apart from unpriced models."""
        cut = any(entry.usage.incomplete for entry in self.entries.values())
        return cut or self.lost or bool(self.gaps or self.conflicts) or bool(self.end and self.end.incomplete)


class SnapshotTaken(Versioned, frozen=True, kw_only=True, tag="spendbus.run.snapshot.v1"):
    data: Snapshot
