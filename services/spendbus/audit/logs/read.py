"""Finding the logs under some paths, and reading each kind with its reader."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from spendbus.audit.logs.copies import Copies
from spendbus.audit.logs.sessions import Logs, Session
from spendbus.audit.logs.settle import settle
from spendbus.audit.logs.totals import Totals
from spendbus.audit.logs.workers import scan_all
from spendbus.errors import SettingsError
from spendbus.prices import Prices

_SQLITE = b"SQLite format 3\0"
_PROMPT_HISTORY = "history.jsonl"


def read_logs(paths: Sequence[Path], prices: Prices) -> Logs:
    """Raises SettingsError for a path that is missing or holds nothing readable."""
    logs = Logs()
    stores: dict[str, int] = {}
    sizes: dict[str, int] = {}
    found = {path: list(_files(path, sizes, stores)) for path in paths}
    causes: dict[str, str] = {}
    readable = set()
    with _no_collection():
        copies = Copies()
        for file, scan in scan_all(sizes):
            logs.extend(scan.faults)
            for piece in scan.pieces:
                copies.add(piece)
            if any(piece.fingerprints or piece.totals or not scan.faults.unreadable for piece in scan.pieces):
                readable.add(file)
            elif scan.faults.unreadable:
                causes[file] = scan.faults.unreadable[0]
        owned = copies.resolve()
        totals = Totals(owned)
        logs.sessions = [settle(name, each, totals, prices) for name, each in owned.items()]
    for file in stores:
        from spendbus.audit.logs.opencode import read_store

        logs.extend(stored := read_store(Path(file), prices))
        if stored.sessions:
            readable.add(file)
    for path, files in found.items():
        if readable.isdisjoint(files):
            cause = next((f" ({causes[file]})" for file in files if file in causes), "")
            raise SettingsError(
                f"{str(path)!r} holds nothing readable{cause}; "
                "give Claude Code transcripts or stream-json logs (.jsonl), or OpenCode's opencode.db. "
                "An export of spendbus's own goes to `import` or `replay`, by its file's name"
            )
    latest: dict[str, Session] = {each.id: each for each in sorted(logs.sessions, key=lambda each: each.ended_at_s)}
    logs.sessions = sorted((each for each in latest.values() if each.spends), key=lambda s: (s.started_at_s, s.id))
    return logs


def _files(path: Path, sizes: dict[str, int], stores: dict[str, int]) -> Iterator[str]:
    """Files each under its kind, by a name that is the same however the path was spelled."""

    def fail(error: OSError) -> None:
        raise error

    try:
        real = os.path.realpath(path.expanduser())
        if os.path.isdir(real):
            files = sorted(
                os.path.join(folder, name)
                for folder, _, names in os.walk(real, onerror=fail)
                for name in names
                if (name.endswith(".jsonl") and name != _PROMPT_HISTORY) or fnmatch(name, "opencode*.db")
            )
        elif path.exists() and not path.is_file():
            raise SettingsError(f"{str(path)!r} is not a file or a folder; save the log to a file first")
        else:
            os.stat(real)
            files = [real]
        for file in filter(os.path.isfile, files):
            (stores if _is_store(file) else sizes)[file] = os.path.getsize(file)
            yield file
    except OSError as error:
        raise SettingsError(f"{str(error.filename or path)!r} cannot be read: {error.strerror}") from error


def _is_store(file: str) -> bool:
    if file.endswith(".jsonl"):
        return False
    with open(file, "rb") as opened:
        return opened.read(len(_SQLITE)) == _SQLITE


@contextmanager
def _no_collection() -> Iterator[None]:
    """Reading makes many objects and no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
