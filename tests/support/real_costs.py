"""What real model calls cost, from public Claude Code transcripts kept beside the checkout.

They are from github.com/ingo-eichhorst/Irrlicht (MIT, Copyright (c) 2025 Ingo Eichhorst), with their text removed.
"""

import json
from functools import cache
from pathlib import Path
from unittest import SkipTest

from spendbus.prices import Prices
from spendbus.runner.provider_usage import read_usage

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "data" / "real" / "claude-transcripts"


@cache
def sessions_nano_usd() -> list[list[int]]:
    """Each transcript's calls, in order. Raises SkipTest, which pytest takes as a skip, where the data is absent."""
    paths = sorted(FOLDER.rglob("*.jsonl"))
    if not paths:
        raise SkipTest(f"no transcripts in {FOLDER}; docs/performance.md says where they come from")
    calls = {}
    for path in paths:
        for line in map(json.loads, path.read_text().splitlines()):
            message = line.get("message")
            if line.get("type") != "assistant" or message["model"] == "<synthetic>":
                continue
            # Forks copy message ids. Without a request id, one is unique only within its session.
            key = message["id"], line.get("requestId") or line["sessionId"]
            first_path, kept = calls.get(key, (path, message))
            calls[key] = first_path, max(kept, message, key=lambda each: each["usage"]["output_tokens"])
    sessions = {}
    for path, message in calls.values():
        tokens, terms = read_usage(message["usage"])
        sessions.setdefault(path, []).append(Prices().cost(message["model"], tokens, terms=terms).nano_usd)
    return list(sessions.values())


def calls_nano_usd() -> list[int]:
    return [cost for session in sessions_nano_usd() for cost in session]
