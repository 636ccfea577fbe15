"""`spendbus.opencode`."""

import os
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from spendbus.outcome import Outcome
from spendbus.runner.job import Job, Show
from spendbus.runner.meter import Meter
from spendbus.runner.opencode import headless
from spendbus.settings import RunOptions, run_settings


class OpenCodeRun:
    """One run. Awaiting it gives the agent's last answer, or raises RunStopped if it did not complete."""

    def __init__(self, meter: Meter, job: Job, show: Show) -> None:
        self.run_id = meter.run_id
        self._meter = meter
        self._work = partial(headless.run, meter, job, show)

    @property
    def outcome(self) -> Outcome | None:
        """None before the run starts, live while it goes on, and final after it."""
        return self._meter.outcome

    def __await__(self) -> Generator[Any, None, str | None]:
        answer = yield from self._work().__await__()
        if not self.outcome or self.outcome.state != "completed":
            raise self._meter.error()
        return answer


def opencode(
    *,
    prompt: str,
    model: str | None = None,
    cwd: str | os.PathLike[str] | None = None,
    allowed_tools: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    on_activity: Show | None = None,
    **run_options: Unpack[RunOptions],
) -> OpenCodeRun:
    """Run a prompt on the user's OpenCode, under a budget."""
    job = Job(prompt, model, Path(cwd) if cwd else None, list(allowed_tools), env=dict(env or {}))
    return OpenCodeRun(Meter(run_settings(None, **run_options)), job, on_activity or (lambda _: None))
