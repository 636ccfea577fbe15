"""The record, read from an export."""

import codecs
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from spendbus.audit.record import Batch, Progress, silently
from spendbus.errors import SettingsError
from spendbus_events import codec
from spendbus_events.envelope import Envelope
from spendbus_events.runs import Numbered

_CHUNK_BYTES = 1 << 17


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """An export that can be read more than once, also if it is a pipe."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb", buffering=_CHUNK_BYTES))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise SettingsError(f"the export cannot be read: {error}") from error
        yield file


def in_file(path: Path) -> Iterator[Batch]:
    with opened(path) as file:
        yield from batches_in(file)


def batches_in(file: IO[bytes], progress: Progress = silently) -> Iterator[Batch]:
    size, number = file.seek(0, 2), 0
    file.seek(0)
    while lines := file.readlines(_CHUNK_BYTES):
        try:
            batch = Batch(list(map(codec.decode, lines)), [])
        except codec.Undecodable:
            batch = _line_by_line(lines, number + 1)
        number += len(lines)
        progress(file.tell(), size)
        yield batch


def closing_decisions(file: IO[bytes]) -> Iterator[Envelope]:
    """The decisions at an export's end, found without reading its events."""
    end = file.seek(0, 2)
    span = _CHUNK_BYTES
    while span < end:
        file.seek(end - span)
        file.readline()
        if any(isinstance(event, Numbered) for event in _line_by_line(file.readlines(4096), 1).events):
            break
        span *= 2
    file.seek(max(0, end - span))
    while lines := file.readlines(_CHUNK_BYTES):
        yield from _line_by_line([line for line in lines if b'"scope"' in line], 1).events


def _line_by_line(lines: list[bytes], first: int) -> Batch:
    batch = Batch([], [])
    for number, line in enumerate(lines, first):
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                batch.events.append(codec.decode(text))
            except codec.Undecodable as error:
                batch.unreadable.append(f"line {number}: {error}")
    return batch
