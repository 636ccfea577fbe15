"""Proof that the auditor can fail: a round's own evidence is spoiled in one way at a time, and it must object."""

import json
from copy import deepcopy

from tests.chaos.auditor import Audit


def _lines(evidence, kind):
    return [(lines, line) for lines in evidence.journals.values() for line in lines if line["kind"] == kind]


def lose_an_event(evidence):
    del evidence.streams["EVENTS"][_lines(evidence, "ack")[0][1]["position"]]


def bill_a_nano_dollar_more(evidence):
    ended = {line["run"] for _, line in _lines(evidence, "end")}
    next(line for _, line in _lines(evidence, "bill") if line["run"] in ended)["cost"] += 1


def miscount_a_budget(evidence):
    position, data = evidence.streams["POOLS"].popitem()
    pool = json.loads(data)
    pool["data"]["spent_nano_usd"] = pool["data"].get("spent_nano_usd", 0) + 1
    evidence.streams["POOLS"][position] = json.dumps(pool).encode()


def hide_a_call_unmarked(evidence):
    name, start = next(
        (name, line) for name, lines in evidence.journals.items() for line in lines if line["kind"] == "start"
    )
    evidence.journals[name].append(start | {"kind": "bill", "call": -1, "cost": 1, "told": []})
    evidence.killed.setdefault(name, False)
    evidence.shown[start["run"]]["incomplete"] = False


def repeat_a_notice(evidence):
    evidence.streams["DECISIONS"][0] = next(iter(evidence.streams["DECISIONS"].values()))


def drop_a_notice(evidence):
    decisions = evidence.streams["DECISIONS"]
    del decisions[next(position for position, data in decisions.items() if not json.loads(data)["data"].get("budget"))]


def halve_the_limits(evidence):
    evidence.limits = {name: limit // 2 for name, limit in evidence.limits.items()}


def fail_replay(evidence):
    evidence.replay.append("a snapshot differs")


SPOILERS = {
    lose_an_event: "lost",
    bill_a_nano_dollar_more: "total",
    miscount_a_budget: "total",
    hide_a_call_unmarked: "total",
    repeat_a_notice: "notice",
    drop_a_notice: "notice",
    halve_the_limits: "overshoot",
    fail_replay: "replay",
}


def unnoticed(evidence):
    known = set(Audit(evidence).problems)
    for spoil, check in SPOILERS.items():
        spoil(spoiled := deepcopy(evidence))
        if not any(problem.startswith(check) for problem in set(Audit(spoiled).problems) - known):
            yield f"auditor: it did not notice {spoil.__name__}"
