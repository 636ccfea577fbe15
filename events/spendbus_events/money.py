"""Money is an integer of nano-dollars. Floats are for people and for `*_usd` fields."""

from typing import Annotated

from msgspec import Meta

NANO_PER_USD = 10**9
MAX_USD = 9_000_000
"""The most that one amount may be: in nano-dollars, JavaScript still reads it exactly."""

NanoUsd = Annotated[int, Meta(ge=0, le=MAX_USD * NANO_PER_USD)]


def to_nano_usd(usd: float) -> int:
    return round(usd * NANO_PER_USD)


def to_usd(nano_usd: int) -> float:
    return nano_usd / NANO_PER_USD


def percent_of(nano_usd: int, percent: int) -> int:
    """The least amount that reaches this share."""
    return -(-nano_usd * percent // 100)


def dollars(nano_usd: int) -> str:
    """For people: cents, and up to four places where the amount has them."""
    whole, places = f"{to_usd(nano_usd):,.4f}".split(".")
    return f"${whole}.{places.rstrip('0'):0<2}"
