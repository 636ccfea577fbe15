"""The folder that `spendbus init` writes: secrets that are made once, and configuration that follows from them."""

import json
import os
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from spendbus.bus import accounts, certificates
from spendbus.errors import SettingsError

# Where infra/compose.yaml and infra/chart mount them.
_STORE = Path("/data")
_TLS = {"cert_file": "/etc/nats/tls/server.crt", "key_file": "/etc/nats/tls/server.key"}
_RELEASE = re.compile(r"[a-z]([a-z0-9-]{0,30}[a-z0-9])?")


def write(folder: Path, hosts: Sequence[str], release: str) -> list[str]:
    """Gives the names in the server's certificate. Keys, tokens and names that are there already are kept."""
    if not _RELEASE.fullmatch(release):
        raise SettingsError(f"--release must be a letter, then up to 31 of a-z, 0-9 and -, not {release!r}")
    built_in = {"localhost", "127.0.0.1", "nats", f"{release}-nats", f"*.{release}-nats-peers"}
    names = built_in | set(map(certificates.checked_host, hosts))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    (folder / "data").mkdir(0o700, exist_ok=True)
    keys = accounts.public_keys(folder)
    tls = _tls(folder, names)
    certified = sorted(certificates.hosts_of(tls["cert"]))
    tokens = {
        use: _kept(folder / f"{use}.token", lambda: secrets.token_hex(24).encode()).decode().strip()
        for use in ("view", "abort")
    }
    config = accounts.server_config(keys, _STORE, "0.0.0.0:4222") | {"tls": _TLS, "http": "0.0.0.0:8222"}
    values = {
        "nats": {"config": config},
        "tls": {part: pem.decode() for part, pem in tls.items()} | {"hosts": certified},
        "keys": {
            role: accounts.creds_path(folder, role).read_text().strip() for role in ("runner", "service", "operator")
        },
        "web": {f"{use}Token": token for use, token in tokens.items()},
    }
    compose = {
        "SPENDBUS_DIR": json.dumps(str(folder.absolute()), ensure_ascii=False).replace("$", "$$"),
        "SPENDBUS_USER": f"{os.getuid()}:{os.getgid()}",
        **{f"SPENDBUS_{use.upper()}_TOKEN": token for use, token in tokens.items()},
    }
    # JSON is both YAML and nats-server's own format.
    for name, content in {"nats.conf": config, "accounts.conf": config["accounts"], "values.yaml": values}.items():
        _write(folder / name, f"{json.dumps(content, indent=2)}\n".encode())
    _write(folder / "compose.env", "".join(f"{name}={value}\n" for name, value in compose.items()).encode())
    _kept(folder / ".gitignore", lambda: b"*\n")
    return certified


def _tls(folder: Path, names: set[str]) -> dict[str, bytes]:
    def ca_key() -> bytes:
        # It is needed only to sign, so it may be kept elsewhere. A new one would not match ca.crt.
        if (folder / "ca.crt").exists() and not (folder / "ca.key").exists():
            raise SettingsError(f"{folder} has ca.crt but no ca.key; put it back, or remove ca.crt for a new authority")
        return _kept(folder / "ca.key", certificates.new_key)

    ca = _kept(folder / "ca.crt", lambda: certificates.authority(ca_key()))
    key = _kept(folder / "server.key", certificates.new_key)
    path = folder / "server.crt"
    present = certificates.hosts_of(path.read_bytes()) if path.exists() else set()
    if names - present or not certificates.still_good(path.read_bytes(), key, ca):
        _write(path, certificates.server(key, names | present, ca, ca_key()))
    return {"ca": ca, "key": key, "cert": path.read_bytes()}


def _kept(path: Path, make: Callable[[], bytes]) -> bytes:
    if not path.exists():
        _write(path, make())
    return path.read_bytes()


def _write(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.touch(0o600, exist_ok=False)
    draft.write_bytes(content)
    draft.replace(path)
