"""Logging, through structlog."""

import sys
from typing import Any


def logger() -> Any:
    """The program's own structlog set-up if it has one. structlog's default would write to stdout, which is data."""
    import structlog  # It brings rich with it, so a run loads it while its runtime starts.

    if structlog.is_configured():
        return structlog.get_logger("spendbus")
    renderer = structlog.dev.ConsoleRenderer(sort_keys=False) if sys.stderr.isatty() else None
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        *([renderer] if renderer else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]),
    ]
    return structlog.wrap_logger(structlog.WriteLogger(sys.stderr), processors=processors)
