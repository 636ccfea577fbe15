"""Each call once, in the session that made it. Forks, `progress` lines and second logs all repeat calls."""

from collections import defaultdict

import msgspec
from msgspec import Struct

from spendbus.audit.logs.scan import Call, Piece

_calls = msgspec.msgpack.Decoder(list[Call])


class Owned(Struct):
    pieces: list[Piece]
    calls: list[Call]
    origins: set[str] = set()
    """The sessions whose calls this one's log has copied."""


class Copies:
    def __init__(self) -> None:
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        self._seen: set[int] = set()
        self._repeated: set[int] = set()

    def add(self, piece: Piece) -> None:
        self._pieces[piece.session].append(piece)
        self._repeated |= self._seen.intersection(piece.fingerprints)
        self._seen.update(piece.fingerprints)

    def resolve(self) -> dict[str, Owned]:
        """Oldest first. A fork's log begins with a line of its own, or else it ends later than the original."""
        owned: dict[str, Owned] = {}
        owners: dict[object, tuple[str, int]] = {}
        for session, pieces in sorted(self._pieces.items(), key=_age):
            owned[session] = mine = Owned(pieces, [])
            went_on = any(each.totals and each.totals[-1].covers_until_s < each.ended_at_s for each in pieces)
            for piece in pieces:
                if not went_on and self._repeated.isdisjoint(piece.fingerprints):
                    mine.calls += piece.sums
                    continue
                for call in _calls.decode(piece.calls):
                    # A mock or a gateway may give one id twice; a copy also has the same request or time.
                    keys = ((call.id, session), (call.id, call.request or call.at_s))
                    if (owner := owners.get(keys[0]) or owners.get(keys[1])) is None:
                        owner = (session, len(mine.calls))
                        mine.calls.append(call)
                    else:
                        calls, index = owned[owner[0]].calls, owner[1]
                        if _fullness(call) > _fullness(calls[index]):
                            calls[index] = call
                        if owner[0] != session:
                            mine.origins.add(owner[0])
                    owners[keys[0]] = owners[keys[1]] = owner
        return owned


def _age(item: tuple[str, list[Piece]]) -> tuple[float, float, str]:
    session, pieces = item
    return min(each.first_line_s for each in pieces), max(each.ended_at_s for each in pieces), session


def _fullness(call: Call) -> tuple[int, bool, bool]:
    return call.output, not call.streamed, not call.cut_off
