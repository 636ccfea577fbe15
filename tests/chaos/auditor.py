"""The judge of a round. It holds the workers' journals against the stored bytes, and imports nothing of spendbus."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, combinations

import nats

_LADDER = {"info": 50, "warning": 75, "critical": 90, "exhausted": 100, "abort": 115}
_NO_MESSAGE = 10037


@dataclass
class Evidence:
    journals: dict[str, list[dict]]
    killed: dict[str, bool]
    """For each killed worker's journal, whether its disk went too."""
    limits: dict[str, int]
    lease_s: float
    streams: dict[str, dict[int, bytes]]
    shown: dict[str, dict]
    """What `spendbus runs` says of each run."""
    replay: list


@dataclass
class _Run:
    journal: str = ""
    labels: dict = field(default_factory=dict)
    budget: int = 0
    calls: dict = field(default_factory=dict)
    recorded: list = field(default_factory=list)
    acks: list = field(default_factory=list)
    end: dict | None = None

    @property
    def bill(self):
        return sum(call["cost"] for call in self.calls.values())

    @property
    def copies(self):
        team, group = self.labels.get("team"), self.labels.get("group")
        return [("org", None)] + [(team, None)] * bool(team) + [("groups", group)] * bool(group)


def read_journals(folder):
    return {
        path.stem: [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
        for path in folder.glob("*.journal")
    }


async def read_streams(url, creds):
    """Message by message from each stream's leader, with no consumer."""
    client, found = await nats.connect(url.split(","), nkeys_seed=str(creds)), {}
    try:
        for name in ("EVENTS", "DECISIONS", "SNAPSHOTS", "POOLS", "SET_ASIDE"):
            found[name], position = {}, 0
            while True:
                request = json.dumps({"seq": position + 1, "next_by_subj": ">"}).encode()
                answer = json.loads((await client.request(f"$JS.API.STREAM.MSG.GET.SPENDBUS_{name}", request, 10)).data)
                if error := answer.get("error"):
                    assert error["err_code"] == _NO_MESSAGE, error
                    break
                position = answer["message"]["seq"]
                found[name][position] = base64.b64decode(answer["message"]["data"])
    finally:
        await client.close()
    return found


class Audit:
    def __init__(self, evidence):
        self.figures = Counter()
        self._evidence = evidence
        self._runs = defaultdict(_Run)
        for name, journal in evidence.journals.items():
            for line in journal:
                self._take(name, line)
        self._totals = {each["subject"]: each["data"]["total_nano_usd"] for each in self._stored("SNAPSHOTS")}
        self._under = defaultdict(list)
        for run_id, run in self._runs.items():
            for copy in run.copies if run.calls else ():
                self._under[copy].append(run_id)
        self.problems = [*self._lost(), *self._wrong_totals(), *self._wrong_notices(), *self._overshoots()]
        self.problems += [f"replay: {problem}" for problem in evidence.replay]

    def _take(self, journal, line):
        if line["kind"] == "unstarted":
            self.figures["starts that failed for want of a bus"] += 1
            return
        run = self._runs[line["run"]]
        match line["kind"]:
            case "start":
                run.journal, run.labels, run.budget = journal, line["labels"], line["budget"]
            case "bill":
                run.calls[line["call"]] = dict(line)
            case "recorded":
                run.calls[line["call"]]["recorded_s"] = line["at_s"]
                run.recorded.append(run.calls[line["call"]])
            case "ack":
                run.acks.append(line)
            case "end":
                run.journal, run.end = journal, line

    def _stored(self, stream):
        return [json.loads(data) for data in self._evidence.streams[stream].values()]

    def _lost(self):
        events = self._evidence.streams["EVENTS"]
        for run in self._runs.values():
            for ack in run.acks:
                self.figures["acknowledgements"] += 1
                if hashlib.sha256(events.get(ack["position"], b"")).hexdigest() != ack["sha256"]:
                    yield f"lost: {ack['id']} was acknowledged at {ack['position']} and is not there"
        for note in self._stored("SET_ASIDE"):
            yield f"lost: an event was set aside: {note}"

    def _in_flight(self, run):
        """With the disk gone, a call is in flight until a later one starts, since that waits for its usage."""
        last_s = max((call["at_s"] for call in run.calls.values()), default=0)
        disk_gone = self._evidence.killed[run.journal]
        return [
            call["cost"]
            for call in run.calls.values()
            if "recorded_s" not in call or (disk_gone and call["recorded_s"] > last_s)
        ]

    def _wrong_totals(self):
        for run_id in self._runs.keys() | self._totals.keys():
            run, shown = self._runs[run_id], self._evidence.shown.get(run_id)
            self.figures.update({"runs that spent": bool(run.calls), "calls": len(run.calls)})
            if run_id not in self._totals or not shown:
                yield f"total: {run_id} has no snapshot"
                continue
            total = self._totals[run_id]
            if shown["state"] == "running" or round(shown["cost_usd"] * 1e9) != total:
                yield f"total: {run_id} shows as {shown['state']} at ${shown['cost_usd']}, with {total} stored"
            differs = run.end and (shown["state"], shown["reason"]) != (run.end["state"], run.end["reason"])
            # An ending that waits in an outbox goes with the disk.
            if differs and not (self._evidence.killed.get(run.journal) and shown["incomplete"]):
                yield f"total: {run_id} ended {run.end['state']} and shows as {shown['state']}"
            if run.end and run.end["reason"] not in (None, "budget_exceeded"):
                yield f"stopped: {run_id} ended with {run.end['reason']}"
            if total == run.bill:
                continue
            flying = self._in_flight(run) if run.journal in self._evidence.killed else []
            if run.bill - total not in {sum(some) for n in range(len(flying) + 1) for some in combinations(flying, n)}:
                yield f"total: {run_id} was billed {run.bill} and counted {total}"
            elif not shown["incomplete"]:
                yield f"total: {run_id} hides calls in flight and is not marked incomplete"
            self.figures["runs killed with calls in flight"] += 1
        pools = {_copy(each["data"]["scope"]): each["data"].get("spent_nano_usd", 0) for each in self._stored("POOLS")}
        for copy in self._under.keys() | pools.keys():
            if pools.get(copy, 0) != self._counted(copy):
                yield f"total: the budget {copy} counts {pools.get(copy)} and its runs {self._counted(copy)}"

    def _counted(self, copy):
        return sum(self._totals.get(run_id, 0) for run_id in self._under.get(copy, ()))

    def _wrong_notices(self):
        issued = defaultdict(list)
        for decision in self._stored("DECISIONS"):
            self.figures["notices and aborts"] += 1
            data = decision["data"]
            scope = _copy(data["budget"]["scope"]) if data.get("budget") else decision["subject"]
            issued[scope].append(data.get("level", "abort"))
        for copy in self._under.keys() | {scope for scope in issued if isinstance(scope, tuple)}:
            levels, due = issued[copy], _level(self._counted(copy), self._evidence.limits[copy[0]])
            if levels != [level for level in _LADDER if level in levels] or (levels or [None])[-1] != due:
                yield f"notice: the budget {copy} has {levels} and stands at {due}"
        for run_id, run in self._runs.items():
            calls = run.recorded + [call for call in run.calls.values() if "recorded_s" not in call]
            total = self._totals.get(run_id, 0)
            steps = [step for step in accumulate(call["cost"] for call in run.recorded) if step < total]
            due = [*dict.fromkeys(filter(None, (_level(step, run.budget) for step in [*steps, total] if calls)))]
            if Counter(issued[run_id]) != Counter(due):
                yield f"notice: {run_id} has {issued[run_id]} and should have {due}"
            if run.end:
                heard = Counter(map(tuple, run.end["heard"]))
                own = {level for level, budget, _ in heard if not budget}
                if any(count > 1 for count in heard.values()) or own != set(due) - {"abort"}:
                    yield f"notice: {run_id} heard {run.end['heard']}, and its own were {due}"
                if sum(len(call["told"]) for call in calls) > len(heard):
                    yield f"notice: the agent of {run_id} was told more than {run.end['heard']}"

    def _hidden(self, run):
        """What it had in flight when it was killed, or cut off for longer than a lease."""
        hidden = sum(call["cost"] for call in run.calls.values() if "recorded_s" not in call)
        for call, step in zip(run.recorded, accumulate(call["cost"] for call in run.recorded), strict=True):
            if not any(ack["cost"] >= step and ack["at_s"] < call["at_s"] + self._evidence.lease_s for ack in run.acks):
                hidden += call["cost"]
        return hidden

    def _overshoots(self):
        for copy, run_ids in self._under.items():
            runs, limit = [self._runs[run_id] for run_id in run_ids], self._evidence.limits[copy[0]]
            bill, bound = sum(run.bill for run in runs), _bound(limit, runs)
            self.figures.update({"budgets": 1, "budgets exhausted": bill >= limit})
            self.figures["budgets past the hard limit plus one call"] += bill >= bound
            if bill >= bound + sum(map(self._hidden, runs)):
                yield f"overshoot: the budget {copy} of {limit} was billed {bill}"
        for run_id, run in self._runs.items():
            if run.calls and run.bill >= _bound(run.budget, [run]):
                yield f"overshoot: {run_id} with a budget of {run.budget} was billed {run.bill}"


def _bound(limit, runs):
    return limit * _LADDER["abort"] // 100 + max(call["cost"] for run in runs for call in run.calls.values())


def _copy(scope):
    return scope["name"], scope.get("value")


def _level(total, limit):
    return next((level for level, percent in reversed(_LADDER.items()) if total * 100 >= limit * percent), None)
