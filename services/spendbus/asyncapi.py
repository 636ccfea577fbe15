"""The public topics as an AsyncAPI 3 document: `python -m spendbus.asyncapi > docs/asyncapi.json`."""

import json
import re
from typing import Any, get_args

import msgspec

from spendbus_events import budgets, codec, queries
from spendbus_events.decisions import AbortIssued, NoticeIssued
from spendbus_events.runs import Control, Numbered, StateText
from spendbus_events.snapshots import SnapshotTaken
from spendbus_events.subjects import EVENTS, LIVE, PARTITIONS, STATE

KINDS = [*get_args(codec.Known), queries.BudgetStands]

_PARAMETERS = {
    "run": "The run's id.",
    "level": "The notice's level.",
    "reason": "The abort's reason.",
    "budget": "The budget's name.",
    "key": "Opaque: one decision of one pool.",
    "window": "Opaque: the budget's generation and window.",
    "copy": "`all`, or a digest of the label's value.",
    "partition": f"The CRC-32 of the run's id, modulo {PARTITIONS}.",
}
_LIVE: dict[str, tuple[str, list[Any]]] = {
    "runSnapshots": (LIVE + ".snapshot.run.{run}", [SnapshotTaken]),
    "runNotices": (LIVE + ".notice.run.{run}.{level}", [NoticeIssued]),
    "runCommands": (LIVE + ".command.run.{run}.{reason}", [AbortIssued]),
    "poolSnapshots": (LIVE + ".snapshot.budget.{budget}.{window}.{copy}", [budgets.PoolTaken]),
    "budgetNotices": (LIVE + ".notice.budget.{budget}.{key}", [NoticeIssued]),
    "budgetCommands": (LIVE + ".command.budget.{budget}.{key}", [AbortIssued]),
    "budgetChanges": (LIVE + ".budgets", [kind for kind in KINDS if issubclass(kind, budgets.Change)]),
}
_QUERIES = {"queryRun": queries.RUN + ".{run}", "queryRunning": queries.RUNNING, "queryBudgets": queries.BUDGETS}
# A dashboard can neither hear nor send these.
_WRITTEN: dict[str, tuple[str, list[Any]]] = {
    "runEvents": (EVENTS + ".{partition}.run.{run}", [kind for kind in KINDS if issubclass(kind, Numbered)]),
    "runControl": (EVENTS + ".{partition}.control.{run}", list(get_args(Control))),
    "savedState": (STATE + ".{run}", [StateText]),
}


def document() -> str:
    kinds = [*KINDS, queries.Query, queries.Page]
    payloads, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    channels = {name: _channel(*each) for name, each in (_LIVE | _WRITTEN).items()}
    channels |= {name: _channel(address, [queries.Query]) for name, address in _QUERIES.items()}
    channels["answers"] = _channel(None, [queries.Page])
    operations = {name: _operation("send", name, "For the dashboard role.") for name in _LIVE}
    operations |= {name: _operation("receive", name, "Closed to the dashboard role.") for name in _WRITTEN}
    reply = {"reply": {"channel": {"$ref": "#/channels/answers"}}}
    operations |= {name: _operation("receive", name, "For the dashboard role.") | reply for name in _QUERIES}
    messages = {kind.__name__: {"payload": payload} for kind, payload in zip(kinds, payloads, strict=True)}
    whole = {
        "asyncapi": "3.0.0",
        "info": {"title": "spendbus", "version": "1", "description": "CloudEvents 1.0 on NATS. See topics.md."},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": {"messages": messages, "schemas": _draft_7(schemas)},
    }
    return json.dumps(whole, indent=2) + "\n"


def _channel(address: str | None, kinds: list[Any]) -> dict[str, Any]:
    messages = {kind.__name__: {"$ref": f"#/components/messages/{kind.__name__}"} for kind in kinds}
    parameters = {name: {"description": _PARAMETERS[name]} for name in re.findall(r"{(\w+)}", address or "")}
    return {"address": address, "messages": messages} | ({"parameters": parameters} if parameters else {})


def _operation(action: str, channel: str, summary: str) -> dict[str, Any]:
    return {"action": action, "channel": {"$ref": f"#/channels/{channel}"}, "summary": summary}


def _draft_7(schema: Any) -> Any:
    """msgspec writes JSON Schema 2020-12 with OpenAPI's discriminator, and AsyncAPI reads draft 7."""
    if isinstance(schema, list):
        return [_draft_7(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    older = {key: _draft_7(value) for key, value in schema.items() if key != "discriminator"}
    if "prefixItems" in older:
        older["additionalItems"] = older.pop("items", True)
        older["items"] = older.pop("prefixItems")
    return older


if __name__ == "__main__":
    print(document(), end="")
