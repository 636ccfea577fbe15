"""The CloudEvents 1.0 envelope, and the bounded field types that events share."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_NAME_LENGTH = 256
MAX_LABELS = 32

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Labels = Annotated[dict[Name, Name], Meta(max_length=MAX_LABELS)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Seq = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Time = Annotated[datetime, Meta(tz=True)]


class Envelope(Struct, frozen=True, kw_only=True, tag_field="type", gc=False):
    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str
    subject: str
    """The run's id, or the budget's name."""
    time: Time


class Versioned(Envelope, frozen=True, kw_only=True):
    """One state of something that changes."""

    sequence: str = ""
    """Of two states of one thing, the newer has the greater. It is text: a CloudEvents integer has only 32 bits."""


def sequence_of(number: int) -> str:
    return f"{number:020}"


class Data(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An event's payload. Fields at their default are left off the wire, so a default never changes."""
