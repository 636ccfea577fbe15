"""Answers the plugin: it reports each call's usage to the meter, and passes on the meter's verdicts and notices."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from spendbus.prices import UNPRICED
from spendbus.runner import saving
from spendbus.runner.gate import Hold
from spendbus.runner.meter import Meter
from spendbus.runner.notices import ROOT
from spendbus.runner.opencode import usage, wire
from spendbus_events.usage import Tokens

REFUSAL = "Stopped: the run is at its limit."


@dataclass
class _Call:
    model: wire.Model
    hold: Hold | None
    stream: usage.Stream = field(default_factory=usage.Stream)
    accepted: bool = False
    streaming: bool = False
    finished: bool = False
    has_children: bool = False


class Adapter:
    def __init__(self, meter: Meter) -> None:
        self.root_id = ""
        self.cards: dict[wire.Model, list[wire.Rates]] = {}
        self.contracted: set[wire.Model] = set()
        self.sessions: set[str] = set()
        """Those that have asked for a call."""
        self.wrapped_up = False
        self._meter = meter
        self._calls: dict[tuple[str, str], _Call] = {}
        self._models: dict[str, wire.Model] = {}
        self._tallies: dict[str, usage.Tally] = defaultdict(usage.Tally)
        self._notices: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._compacted: set[str] = set()
        self._over_http: set[wire.Model] = set()

    def before_gate(self, gate: wire.Gate) -> None:
        """In the order of the plugin's messages, so that totals are never compared with streams read after them."""
        self.sessions.add(gate.session.id)
        if gate.finished is not False and (parent := self._calls.get((gate.session.parent or "", "primary"))):
            parent.has_children = True
        if gate.kind in ("primary", "compaction"):  # The session's own loop, so its last call is booked by now.
            self.settle(gate.session, ("primary", "compaction"))

    async def gate(self, gate: wire.Gate) -> dict[str, Any]:
        meter, session_id = self._meter, gate.session.id
        agent, caller = self._agent(session_id), f"{session_id}:{gate.kind}"
        if agent == ROOT and gate.finished and meter.notices.root_heard_exhausted:
            self.wrapped_up = True  # It is not woken again for each subagent that the budget stopped.
            return {"error": REFUSAL}
        texts = await meter.admit(agent, caller=caller, with_notices=gate.messages is not None)
        if texts is None:
            return {"error": REFUSAL}
        self._calls[session_id, gate.kind] = _Call(gate.model, meter.gate.holds.get(caller))
        self._models[session_id] = gate.model
        # OpenCode does not store what a plugin adds. Kept in its place, a notice leaves the prompt cache intact.
        notices, end = self._notices[session_id], gate.messages
        if gate.kind == "compaction":
            self._compacted.add(session_id)
        elif end is not None:  # In a rewritten history, an old place could part a tool call from its result.
            compacted = session_id in self._compacted or any(at > end for at, _ in notices)
            self._compacted.discard(session_id)
            notices[:] = [(end if compacted else at, text) for at, text in notices] + [(end, text) for text in texts]
        return {"notices": notices}

    def save(self, save: wire.Save) -> dict[str, Any]:
        text = msgspec.json.encode(save.input).decode()
        try:
            self._meter.save_state(text if save.ask is None else str(save.input["state"]))
        except (ValueError, KeyError) as error:
            return {"error": f"Not saved: {error}"}
        return {"content": saving.SAVED}

    def on_response(self, message: wire.Response | wire.UsageLine | wire.ResponseEnd) -> None:
        if call := self._calls.get(key := (message.session_id, message.kind)):
            if isinstance(message, wire.UsageLine):
                call.stream.add(message.line)
            elif isinstance(message, wire.Response):
                self._over_http.add(call.model)
                call.accepted = call.streaming = message.status < 300
                if not call.accepted:  # A refused request is not billed.
                    self._close(key)
            else:
                call.streaming, call.finished = False, not message.cut
                if call.stream.tokens:
                    self._close(key)
                if message.cut:  # Even a stream that showed usage may have had more to show.
                    self._meter.mark_incomplete()

    def settle(self, session: wire.Session, kinds: tuple[str, ...] | None = None) -> None:
        """The session's calls of these kinds are over, and its totals are current."""
        over = [key for key in self._calls if key[0] == session.id and (kinds is None or key[1] in kinds)]
        unseen = [call for key in over if (call := self._calls[key]).accepted and not call.stream.tokens]
        holds = [self._count(key) for key in over]
        if not any(call.stream.whole for key, call in self._calls.items() if key[0] == session.id):
            model = self._models.get(session.id) or session.model
            if model and (surplus := self._tallies[session.id].take_surplus(session)):
                tokens, nano_usd = surplus
                self._record(session.id, model, tokens, nano_usd if self.cards.get(model) else None)
            elif unseen:  # The provider took the call, and neither its stream nor OpenCode says what it used.
                for call in unseen:
                    if call.finished:
                        self._meter.record(call.model.id, Tokens(), UNPRICED, provider=call.model.provider)
                self._meter.mark_incomplete()
        for hold in holds:
            self._meter.gate.leave(hold)

    def unsettled(self) -> dict[str, list[_Call]]:
        found = defaultdict(list)
        for (session_id, _), call in self._calls.items():
            found[session_id].append(call)
        return found

    def release_blind_parents(self) -> None:
        """Where a stream shows no usage, a parent's cost comes after its children's, who would wait for it."""
        for call in self._calls.values():
            # A child in the background may be an earlier call's, and start while this one awaits its response.
            unanswered = call.model in self._over_http and not call.accepted
            if call.has_children and not call.streaming and not unanswered:
                self._meter.gate.leave(call.hold)

    def _close(self, key: tuple[str, str]) -> None:
        self._meter.gate.leave(self._count(key))

    def _count(self, key: tuple[str, str]) -> Hold | None:
        call = self._calls.pop(key)
        if tokens := call.stream.tokens:
            card = self.cards.get(call.model, [])
            self._record(key[0], call.model, tokens, usage.cost_nano_usd(card, tokens))
            if call.stream.whole:
                self._tallies[key[0]].add(tokens, card)
            else:  # The stream was cut, and OpenCode books nothing of it.
                self._meter.mark_incomplete()
        return call.hold

    def _record(self, session_id: str, model: wire.Model, tokens: Tokens, nano_usd: int | None) -> None:
        cost = self._meter.settings.prices.cost(
            model.id, tokens, reported_nano_usd=nano_usd, contracted=model in self.contracted, provider=model.provider
        )
        self._meter.record(model.id, tokens, cost, agent=self._agent(session_id), provider=model.provider)

    def _agent(self, session_id: str) -> str:
        return ROOT if session_id == self.root_id else session_id
