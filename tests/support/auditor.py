"""The judge of a simulated fleet. It keeps its own bill, and uses none of the rules that it judges."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

_DAY_S = 86_400
_LADDER = ("info", "warning", "critical", "exhausted", "abort")
_STALE_S = 15
"""How long a limit may outlive its change when the nudge is lost: a lease, and the way there and back."""


@dataclass
class _Call:
    run_id: str
    labels: dict[str, str]
    began_s: float
    ended_s: float
    cost_nano_usd: int
    reported: bool = False


class Auditor:
    """Its windows are UTC days, or none. A copy is a budget's name, a label's value and a window's start."""

    def __init__(self):
        self.calls = []
        self.faults = []
        self.refusals = 0
        self.decisions = defaultdict(list)
        self._shapes = {}
        self._limits = defaultdict(list)
        self._crashed = set()
        self._ids = set()

    def limit_set(self, now_s, setting):
        self._shapes[setting.name] = setting.shape
        self._limits[setting.name].append((now_s, setting.limits))

    def crashed(self, run_id):
        self._crashed.add(run_id)

    def reported(self, call):
        call.reported = True

    def called(self, now_s, run_id, labels, step):
        """No call starts once the hard limit is billed, so the bill stays under that limit plus one call."""
        for copy in self._copies(labels, now_s):
            billed = sum(
                call.cost_nano_usd
                for call in self.calls
                if (call.reported or call.run_id not in self._crashed) and self._within(copy, call, call.began_s)
            )
            if billed >= max(_steps(limits)[-1] for limits in self._lately(copy[0], now_s)):
                self.faults.append(f"overshoot: a call of {run_id} began with {billed} billed to {copy}")
        self.calls.append(call := _Call(run_id, labels, now_s, now_s + step.call_s, step.cost_nano_usd))
        return call

    def refused(self, now_s, scope, root):
        self.refusals += 1
        billed = self.reported_nano_usd(copy_of(scope))
        if billed < min(_steps(limits)[-1 if root else -2] for limits in self._lately(scope.name, now_s)):
            self.faults.append(f"early stop: refused with {billed} billed to {copy_of(scope)}")

    def decided(self, now_s, decision):
        data = decision.data
        copy, step = copy_of(data.budget.scope), _LADDER.index(getattr(data, "level", "abort"))
        known = {limits.budget_nano_usd: limits for _, limits in self._limits[copy[0]]}
        if not _steps(known[data.limit_nano_usd])[step] <= data.total_nano_usd <= self.reported_nano_usd(copy):
            self.faults.append(f"false notice: {_LADDER[step]} at {data.total_nano_usd} for {copy}")
        for earlier_s, earlier_step in self.decisions[copy][-1:]:
            if step <= earlier_step and not self._raised_since(copy[0], earlier_s - _STALE_S):
                self.faults.append(f"repeated notice: {_LADDER[step]} for {copy}")
        if decision.id in self._ids:
            self.faults.append(f"repeated notice: the id {decision.id}")
        self._ids.add(decision.id)
        self.decisions[copy].append((now_s, step))

    def close(self, unfinished):
        """Gives every fault."""
        self.faults += [f"deadlock: {run_id} never finished" for run_id in unfinished]
        for copy in {copy for call in self.calls for copy in self._copies(call.labels, call.ended_s)}:
            ends_s = copy[2] + _DAY_S if copy[2] else float("inf")
            held = [limits for at_s, limits in self._limits[copy[0]] if at_s < ends_s - _STALE_S][-1:]
            held += [limits for at_s, limits in self._limits[copy[0]] if at_s >= ends_s - _STALE_S]
            billed = self.reported_nano_usd(copy)
            due = min(sum(billed >= step for step in _steps(limits)) for limits in held) - 1
            if due > max((step for _, step in self.decisions[copy]), default=-1):
                self.faults.append(f"missing notice: {_LADDER[due]} for {copy}")
        return self.faults

    def reported_nano_usd(self, copy):
        return sum(
            each.cost_nano_usd for each in self.calls if each.reported and self._within(copy, each, each.ended_s)
        )

    def _copy(self, name, labels, at_s):
        shape = self._shapes[name]
        if all(labels.get(key) == value for key, value in shape.match.items()):
            return name, labels.get(shape.per), int(at_s // _DAY_S * _DAY_S) if shape.window else 0
        return None

    def _copies(self, labels, at_s):
        return [copy for name in self._shapes if (copy := self._copy(name, labels, at_s))]

    def _within(self, copy, call, at_s):
        return self._copy(copy[0], call.labels, at_s) == copy

    def _lately(self, name, now_s):
        earlier = [limits for at_s, limits in self._limits[name] if at_s <= now_s - _STALE_S]
        return earlier[-1:] + [limits for at_s, limits in self._limits[name] if at_s > now_s - _STALE_S]

    def _raised_since(self, name, since_s):
        history = self._limits[name]
        return any(
            at_s >= since_s and limits.budget_nano_usd > before.budget_nano_usd
            for (_, before), (at_s, limits) in pairwise(history)
        )


def copy_of(scope):
    return scope.name, scope.value, scope.start_s


def _steps(limits):
    return [limits.budget_nano_usd * percent // 100 for percent in (50, 75, 90, 100, 100 + limits.grace_percent)]
