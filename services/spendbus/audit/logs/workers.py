"""Scanning many files on every core, with progress on a terminal."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from importlib import import_module

import msgspec

from spendbus.audit.logs.scan import Scan, scan

_BATCH_BYTES = 16 * 2**20
_MOST_WORKERS = 8
_QUIET_S = 0.5


def scan_all(sizes: Mapping[str, int]) -> Iterator[tuple[str, Scan]]:
    """In the order given."""
    batches: list[list[str]] = []
    room = 0
    for path, size in sizes.items():
        if room <= 0:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(path)
        room -= size
    whole, done, shown = sum(sizes.values()), 0, False
    quiet_until_s = time.monotonic() + _QUIET_S
    try:
        for batch, scans in zip(batches, _scanned(batches), strict=True):
            yield from zip(batch, scans, strict=True)
            done += sum(sizes[path] for path in batch)
            if time.monotonic() > quiet_until_s and sys.stderr.isatty():
                print(
                    f"\rReading logs: {done / 1e6:,.0f} of {whole / 1e6:,.0f} MB", end="", file=sys.stderr, flush=True
                )
                shown = True
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _scanned(batches: list[list[str]]) -> Iterator[list[Scan]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (workers := min(cores, len(batches) // 2, _MOST_WORKERS)) < 2:
        yield from ([scan(path) for path in batch] for batch in batches)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    context = get_context("fork" if sys.platform == "linux" and threading.active_count() == 1 else "spawn")
    pool = ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        results = pool.map(_packed, batches)
        import_module("genai_prices.data")  # While the workers read.
        yield from map(msgspec.msgpack.Decoder(list[Scan]).decode, results)
    finally:
        pool.shutdown(cancel_futures=True)


def _packed(batch: list[str]) -> bytes:
    return msgspec.msgpack.encode([scan(path) for path in batch])
