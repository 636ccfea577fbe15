"""A prompt run to its end with nobody attending, as `spendbus run` does it on any runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Job:
    prompt: str
    model: str | None = None
    cwd: Path | None = None
    allowed_tools: list[str] = field(default_factory=list)
    permission_mode: str | None = None
    env: dict[str, str] = field(default_factory=dict)


class Activity(NamedTuple):
    """Something that an agent said, or a tool that it called."""

    kind: Literal["text", "tool"]
    text: str
    subagent: bool = False

    @classmethod
    def of_tool(cls, name: str, arguments: Mapping[str, object], subagent: bool) -> "Activity":
        subject = next((value for value in arguments.values() if isinstance(value, str)), "")
        return cls("tool", f"{name} {subject}", subagent)


Show = Callable[[Activity], None]
