"""Who may do what on the bus, as nats-server configuration.

Runners have an account of their own. Inside one account, permissions on subjects are not enough: a client that picks
its reply subject can make the server publish there.
"""

import os
from pathlib import Path
from typing import Any, Literal, get_args

import nkeys

from spendbus.bus import streams
from spendbus_events import subjects

Role = Literal["runner", "service", "operator"]

_RUNNERS_SEND = [f"{subjects.EVENTS}.*.run.*", f"{subjects.STATE}.*", f"{subjects.ASK}.>"]
_RUNNERS_HEAR = [f"{subjects.LIVE}.notice.run.>", f"{subjects.LIVE}.command.run.>", f"{subjects.NUDGE}.>"]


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

    everything = ["spendbus.v1.>"]
    return {
        "SPENDBUS": {
            "jetstream": "enabled",
            "users": [
                user("service", [*everything, "$JS.>", "_INBOX.>", "_R_.>"], everything),
                user("operator", [*everything, "$JS.>"], everything),
            ],
            "exports": [{"service": each} for each in _RUNNERS_SEND] + [{"stream": each} for each in _RUNNERS_HEAR],
        },
        "RUNNERS": {
            "users": [user("runner", _RUNNERS_SEND, _RUNNERS_HEAR)],
            "imports": [{"service": {"account": "SPENDBUS", "subject": each}} for each in _RUNNERS_SEND]
            + [{"stream": {"account": "SPENDBUS", "subject": each}} for each in _RUNNERS_HEAR],
        },
    }


def server_config(keys: dict[Role, str], store: Path, listen: str) -> dict[str, Any]:
    return {
        "listen": listen,
        "max_payload": 32 * streams.MAX_EVENT_BYTES,
        # By default the server syncs every two minutes, and a power cut loses what it acknowledged in between.
        "jetstream": {"store_dir": str(store), "sync_interval": "always"},
        "accounts": accounts(keys),
    }
