"""What OpenCode's API and our plugin send."""

from typing import Any

from msgspec import Struct, field

from spendbus_events.usage import Tokens


class Cache(Struct, frozen=True):
    read: float = 0
    write: float = 0


class SessionTokens(Struct, frozen=True):
    """OpenCode's `output` leaves out `reasoning`."""

    input: float = 0
    output: float = 0
    reasoning: float = 0
    cache: Cache = Cache()

    @property
    def tokens(self) -> Tokens:
        counts = (self.input, self.output + self.reasoning, self.reasoning, self.cache.read, self.cache.write)
        return Tokens(*map(int, counts))


class Model(Struct, frozen=True):
    id: str
    provider: str = field(name="providerID")


class Session(Struct, frozen=True):
    """Its cost and tokens are cumulative, and leave out its children."""

    id: str
    parent: str | None = field(default=None, name="parentID")
    cost: float = 0
    tokens: SessionTokens = SessionTokens()
    model: Model | None = None
    outcome: str | None = None


class Tier(Struct, frozen=True):
    size: int = 0


class Rates(Struct, frozen=True):
    """US dollars for a million tokens, in calls whose context is above the tier's size."""

    input: float
    output: float
    cache: Cache = Cache()
    tier: Tier = Tier()


class Listing(Model, frozen=True, kw_only=True):
    cost: list[Rates] = []


class Gate(Struct, tag="gate"):
    ask: int
    session: Session
    model: Model
    kind: str
    messages: int | None = None
    """How many the request has, if notices can be added to it."""
    finished: bool | None = None
    """Whether the agent's last message called no tool. None before its first."""


class Response(Struct, tag="response"):
    session_id: str
    kind: str
    status: int


class UsageLine(Struct, tag="usage"):
    session_id: str
    kind: str
    line: str


class ResponseEnd(Struct, tag="end"):
    session_id: str
    kind: str
    cut: bool = False


class Save(Struct, tag="save"):
    input: Any
    ask: int | None = None


class Event(Struct, tag="event"):
    name: str
    data: dict[str, Any]


FromPlugin = Gate | Response | UsageLine | ResponseEnd | Save | Event
