"""Who may do what on the bus, as nats-server configuration.

Runners and dashboards have accounts of their own. Inside one account, permissions on subjects are not enough:
a client that picks its reply subject can make the server publish there.
"""

import os
from pathlib import Path
from typing import Any, Literal, get_args

import nkeys

from spendbus.bus import streams
from spendbus_events import subjects

Role = Literal["runner", "service", "operator", "dashboard"]

_RUNNERS_SEND = [f"{subjects.EVENTS}.*.run.*", f"{subjects.STATE}.*", f"{subjects.ASK}.>"]
_RUNNERS_HEAR = [f"{subjects.LIVE}.notice.run.>", f"{subjects.LIVE}.command.run.>", f"{subjects.NUDGE}.>"]
_DASHBOARDS_SEND = [f"{subjects.QUERY}.>"]
_DASHBOARDS_HEAR = [f"{subjects.LIVE}.>"]
_READ = [
    *(f"$JS.API.STREAM.{verb}.*" for verb in ("INFO", "MSG.GET")),
    *(f"$JS.API.CONSUMER.{verb}.>" for verb in ("CREATE", "INFO", "DELETE", "MSG.NEXT")),
]
_DERIVED = [f"{root}.>" for root in (subjects.SNAPSHOTS, subjects.POOLS, subjects.RECEIPTS)]
_CONTROL = [f"{subjects.EVENTS}.*.control.*", subjects.BUDGETS]
_SERVICES_SEND = [
    *_READ,
    *_DERIVED,
    *_CONTROL,
    *(f"{root}.>" for root in (subjects.DECISIONS, subjects.RUNNING, subjects.SET_ASIDE, subjects.NUDGE)),
    *("$JS.ACK.>", "_INBOX.>", "_R_.>"),
]
_SERVICES_HEAR = [
    f"{root}.>" for root in (subjects.ASK, subjects.QUERY, subjects.HEALTH, subjects.LIVE, subjects.NUDGE)
]
# An operator can also run agents, import, rebuild and restore.
_OPERATORS_SEND = [
    *_READ,
    *_DERIVED,
    *_CONTROL,
    *_RUNNERS_SEND,
    *_DASHBOARDS_SEND,
    *(f"$JS.API.STREAM.{verb}.*" for verb in ("CREATE", "UPDATE", "DELETE", "SNAPSHOT", "RESTORE")),
    "$JS.SNAPSHOT.>",
    f"$JS.API.STREAM.MSG.DELETE.{streams.SNAPSHOTS}",
    f"{subjects.DECISIONS}.*.budget.>",
    f"{subjects.HEALTH}.*",
]


def creds_path(folder: Path, role: Role) -> Path:
    return folder / f"{role}.nk"


def public_keys(folder: Path) -> dict[Role, str]:
    """Each role's public key. A role with no key in the folder gets a new one, which only the user can read."""
    keys = {}
    for role in get_args(Role):
        path = creds_path(folder, role)
        if not path.exists():
            draft = path.with_suffix(".new")
            draft.touch(0o600)
            draft.write_bytes(nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER))
            draft.rename(path)
        keys[role] = nkeys.from_seed(bytearray(path.read_bytes().strip())).public_key.decode()
    return keys


def accounts(keys: dict[Role, str]) -> dict[str, Any]:
    def user(role: Role, publish: list[str], subscribe: list[str]) -> dict[str, Any]:
        permissions = {"publish": {"allow": publish}, "subscribe": {"allow": ["_INBOX.>", *subscribe]}}
        return {"nkey": keys[role], "permissions": permissions}

    def apart(role: Role, send: list[str], hear: list[str]) -> dict[str, Any]:
        imports = [{"service": {"account": "SPENDBUS", "subject": each}} for each in send]
        imports += [{"stream": {"account": "SPENDBUS", "subject": each}} for each in hear]
        return {"users": [user(role, send, hear)], "imports": imports}

    exports = [{"service": each} for each in _RUNNERS_SEND + _DASHBOARDS_SEND]
    exports += [{"stream": each} for each in (f"{subjects.LIVE}.>", f"{subjects.NUDGE}.>")]
    return {
        "SPENDBUS": {
            "jetstream": "enabled",
            "users": [
                user("service", _SERVICES_SEND, _SERVICES_HEAR),
                user("operator", _OPERATORS_SEND, [f"{subjects.LIVE}.>", f"{subjects.NUDGE}.>"]),
            ],
            "exports": exports,
        },
        "RUNNERS": apart("runner", _RUNNERS_SEND, _RUNNERS_HEAR),
        "DASHBOARDS": apart("dashboard", _DASHBOARDS_SEND, _DASHBOARDS_HEAR),
    }


def server_config(keys: dict[Role, str], store: Path, listen: str, websocket: str | None = None) -> dict[str, Any]:
    """`websocket` is a second address to listen on. It has no TLS, so it is for loopback or behind a proxy."""
    return {
        "listen": listen,
        **({"websocket": {"listen": websocket, "no_tls": True}} if websocket else {}),
        "max_payload": 4 * streams.MAX_MESSAGE_BYTES,
        # By default the server syncs every two minutes, and a power cut loses what it acknowledged in between.
        "jetstream": {"store_dir": str(store), "sync_interval": "always"},
        "accounts": accounts(keys),
    }
