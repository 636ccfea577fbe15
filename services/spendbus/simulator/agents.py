"""Scripted agents: a root that works, delegates and answers notices as it is told to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from spendbus.simulator.calls import Billed, Reply, Request

PROMPT = "[agent:root] Survey this repository and write up what you find."

Tool = tuple[str, dict[str, Any]]


def busywork(request: Request) -> Tool:
    """A read that differs each time, so that no runtime takes it for a loop."""
    name = f"notes-{request.agent}-{request.turn}.md"
    return ("read", {"path": name}) if _on_opencode(request) else ("Read", {"file_path": name})


def delegate(request: Request, name: str, *, background: bool) -> Tool:
    task = {"description": f"Survey {name}", "prompt": f"[agent:{name}] Survey your part."}
    if _on_opencode(request):
        return ("subagent", task | {"agent": "general", "background": background})
    return ("Agent", task | {"subagent_type": "general-purpose", "run_in_background": background})


def save(request: Request, state: str) -> Tool:
    return (next(name for name in request.tools if name.endswith("task_update")), {"state": state})


def is_compaction(request: Request) -> bool:
    if _on_opencode(request):
        return "You MUST summarize" in request.news or "Return only the structured summary" in request.news
    return "<summary>" in request.news and "<task-notification>" not in request.news


def _on_opencode(request: Request) -> bool:
    return "read" in request.tools


@dataclass
class Team:
    """A script. A count of None is an agent that never stops."""

    subagents: int = 0
    background: bool = False
    root_calls: int | None = None
    subagent_calls: int | None = None
    saves_at: str | None = None
    """The root saves its state on a notice of this level."""
    stops_after_saving: bool = True
    state: str = "Surveyed the first part. The rest remains."
    billed: Callable[[Request], Billed] = lambda _: Billed()
    delay_s: float = 0.0
    saved: bool = field(default=False, init=False)

    def __call__(self, request: Request) -> Reply:
        text, tools = self._root(request) if request.agent == "root" else self._other(request)
        return Reply(text, tools, self.billed(request), self.delay_s)

    def _root(self, request: Request) -> tuple[str, list[Tool]]:
        if is_compaction(request):
            return self._other(request)
        if self.saves_at and not self.saved and f"COST BUDGET {self.saves_at.upper()}" in request.news:
            self.saved = True
            return "The budget is running out, so I am saving my state.", [save(request, self.state)]
        if (self.saved and self.stops_after_saving) or request.turn + 1 >= (self.root_calls or float("inf")):
            return "Done.", []
        if request.turn == 0 and self.subagents:
            names = [f"part-{number + 1}" for number in range(self.subagents)]
            return "I will split this up.", [delegate(request, name, background=self.background) for name in names]
        return "", [busywork(request)]

    def _other(self, request: Request) -> tuple[str, list[Tool]]:
        if is_compaction(request):
            summary = f"## Objective\n[agent:{request.agent}] The survey is under way."
            return summary if _on_opencode(request) else f"<summary>{summary}</summary>", []
        if request.agent == "side" or request.turn + 1 >= (self.subagent_calls or float("inf")):
            return "Surveyed.", []
        return "", [busywork(request)]
