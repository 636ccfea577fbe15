"""What a script sees of a request, what it answers, and what the answer is billed."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

MODEL = "claude-sonnet-4-6"
_AGENT_TAG = re.compile(r"\[agent:([\w-]+)\]")


@dataclass(frozen=True)
class Billed:
    """The tokens of one call. The default costs $0.03."""

    input: int = 2_000
    output: int = 1_400
    cache_read: int = 10_000
    cache_write_5m: int = 0
    cache_write_1h: int = 0

    @classmethod
    def costing(cls, usd: float) -> "Billed":
        """A call of this cost, to the nearest $0.000003, whose context is too small to be compacted."""
        output, rest = divmod(round(usd * 1e6 / 3) - 1, 5)
        return cls(input=rest + 1, output=output, cache_read=0)

    @property
    def cost_nano_usd(self) -> int:
        # MODEL's rates, for every model name. They are written out so that the bill owes nothing to what it checks.
        return (
            self.input * 3_000
            + self.output * 15_000
            + self.cache_read * 300
            + self.cache_write_5m * 3_750
            + self.cache_write_1h * 6_000
        )


@dataclass(frozen=True)
class Reply:
    text: str = ""
    tools: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    billed: Billed = Billed()
    delay_s: float = 0.0
    stop_reason: str | None = None
    status: int = 200


@dataclass
class Request:
    """One Messages API request. A prompt names its agent with a tag such as `[agent:root]`."""

    body: dict[str, Any]
    turn: int = 0
    """How many requests this agent made before."""

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @cached_property
    def tools(self) -> list[str]:
        return [tool["name"] for tool in self.body.get("tools", [])]

    @cached_property
    def agent(self) -> str:
        """The tag's name, or `side` for a call that no agent made, such as a title."""
        for message in self.body["messages"]:
            if message["role"] == "user" and (tag := _AGENT_TAG.search(json.dumps(message["content"]))):
                return tag[1] if self.tools else "side"
        return "side"

    @cached_property
    def text(self) -> str:
        """All that the model is told, system prompt included."""
        return json.dumps([self.body.get("system"), self.body["messages"]])

    @cached_property
    def news(self) -> str:
        """What the model is told after its own last message."""
        messages = self.body["messages"]
        own = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        return json.dumps(messages[own[-1] + 1 :] if own else messages)


@dataclass(frozen=True)
class Call:
    """A line of the bill. The call is billed when it arrives, at this monotonic time."""

    request: Request
    reply: Reply
    at_s: float


Script = Callable[[Request], Reply]
