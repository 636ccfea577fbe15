"""Kinds of argument that several commands take."""

from typing import Annotated

from cyclopts import Parameter

from spendbus.settings import amount_nano_usd
from spendbus_events.money import to_usd

# Taken as text, so that a wrong amount is refused by name and not mistaken for a flag.
Amount = Annotated[str | None, Parameter(allow_leading_hyphen=True, metavar="USD")]
Pairs = Annotated[list[str] | None, Parameter(metavar="KEY=VALUE", json_list=False)]


def usd_in(flag: str, text: str | None) -> float | None:
    return None if text is None else to_usd(amount_nano_usd(flag, text))
