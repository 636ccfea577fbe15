"""The hooks that stand before each model call. Only `additionalContext` reaches the model; `systemMessage` does not."""

import re
from dataclasses import replace
from typing import Any

import msgspec
from claude_agent_sdk import HookMatcher

from spendbus.runner.claude.adapter import Adapter
from spendbus.runner.notices import ROOT

HookInput = dict[str, Any]

# A hook that times out crashes the CLI, so ours outlast any run: the longest that a JavaScript timer allows.
LONGEST_WAIT_MS = 2**31 - 1
_REFUSAL = {"continue_": False, "stopReason": "Stopped: the run is at its limit."}


class Hooks:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._meter = adapter.meter
        self._root_finished = False
        self._command_given = False

    def beside(self, theirs: dict[Any, list[HookMatcher]] | None) -> dict[Any, list[HookMatcher]]:
        """The user's hooks and ours."""
        hooks = {event: list(matchers) for event, matchers in (theirs or {}).items()}
        for event in hooks.keys() & {"Stop", "SubagentStop"}:
            hooks[event] = [replace(each, hooks=[self._gated(hook) for hook in each.hooks]) for each in hooks[event]]
        ours: list[tuple[str, str | None, Any]] = [
            ("UserPromptSubmit", None, self._on_prompt),
            ("PostToolBatch", None, self._before_call),
            ("SubagentStart", None, self._on_subagent_start),
            ("PreCompact", "manual", self._on_manual_compaction),
            ("SessionStart", "compact", self._before_call_or_halt),
            ("Stop", None, self._on_stop),
            ("SubagentStop", None, self._on_stop),
            ("StopFailure", None, self._on_failure),
        ]
        if tool := self._meter.settings.state_tool:
            ours.append(("PostToolUse", f"^{re.escape(tool)}$", self._on_own_state_tool))
        for event, matcher, hook in ours:
            hooks.setdefault(event, []).append(HookMatcher(matcher, [hook], LONGEST_WAIT_MS // 1000, "block"))
        return hooks

    async def _before_call(self, given: HookInput, *_: object) -> dict[str, Any]:
        agent = _agent(given)
        tools = {call["tool_use_id"]: call["tool_name"] for call in given.get("tool_calls", [])}
        if agent == ROOT and "StructuredOutput" in tools.values():
            await self._adapter.settle(ROOT, self._meter.gate.holds.get(ROOT), set(tools))
            if self._meter.gate.refuses(root=True):
                self._adapter.last_word_unchecked = True
                return _REFUSAL
        notices = await self._adapter.admit(agent, set(tools))
        if notices is None:
            return _REFUSAL
        if agent == ROOT:
            self._root_finished = self._command_given = False
        return _context(given, notices)

    async def _before_call_or_halt(self, given: HookInput, *_: object) -> dict[str, Any]:
        answer = await self._before_call(given)
        if answer is _REFUSAL:
            await self._adapter.halt(_agent(given))
        return answer

    async def _on_subagent_start(self, given: HookInput, *_: object) -> dict[str, Any]:
        if self._command_given:  # A command can run as a subagent, in place of the root's call.
            await self._adapter.read()
            self._adapter.withdraw_root_call()
        return await self._before_call_or_halt(given)

    async def _on_manual_compaction(self, given: HookInput, *_: object) -> dict[str, Any]:
        if await self._adapter.admit(ROOT, with_notices=False) is None:
            return {"decision": "block", "reason": _REFUSAL["stopReason"]}
        return {}

    async def _on_failure(self, given: HookInput, *_: object) -> dict[str, Any]:
        await self._adapter.settle(_agent(given), self._meter.gate.holds.get(_agent(given)))
        return {}

    async def _on_prompt(self, given: HookInput, *_: object) -> dict[str, Any]:
        # A root that has wrapped up as it was told is not woken again for each subagent that the budget stopped.
        woken = given["prompt"].lstrip().startswith("<task-notification>")
        if woken and self._root_finished and self._meter.notices.root_heard_exhausted:
            return _REFUSAL
        self._meter.clock.run()
        empty_turns = self._adapter.empty_turns
        answer = await self._before_call(given)
        if self._adapter.empty_turns != empty_turns:  # Another hook blocked the prompt; the CLI did not wait for us.
            self._adapter.withdraw_root_call()
        self._command_given = given["prompt"].lstrip().startswith("/")
        return answer

    async def _on_stop(self, given: HookInput, *_: object) -> dict[str, Any]:
        agent = _agent(given)
        self._root_finished |= agent == ROOT
        if not given.get("agent_type", ROOT):  # A compaction, which ends as a subagent that never started.
            return {}
        await self._adapter.settle(agent, self._meter.gate.holds.get(agent))
        if not self._meter.gate.refuses(root=agent == ROOT):
            return {}
        if agent == ROOT and given.get("stop_hook_active"):  # A hook in the user's settings keeps it going.
            self._meter.enforce()
        return _REFUSAL  # It overrides any other hook's call for more work.

    def _gated(self, hook: Any) -> Any:
        """The user's own Stop hook. When it sends the agent back to work, that is a call like any other."""

        async def gated(given: HookInput, *rest: object) -> Any:
            answer = await hook(given, *rest)
            if not answer or answer.get("decision") != "block":
                return answer
            if (notices := await self._adapter.admit(_agent(given))) is None:
                return _REFUSAL
            return answer | _context(given, notices, answer.get("hookSpecificOutput", {}).get("additionalContext"))

        return gated

    async def _on_own_state_tool(self, given: HookInput, *_: object) -> dict[str, Any]:
        self._meter.save_state(msgspec.json.encode(given["tool_input"]).decode())
        return {}


def _context(given: HookInput, notices: list[str], theirs: str | None = None) -> dict[str, Any]:
    text = "\n".join(filter(None, [theirs, *notices]))
    return (
        {"hookSpecificOutput": {"hookEventName": given["hook_event_name"], "additionalContext": text}} if text else {}
    )


def _agent(given: HookInput) -> str:
    return str(given.get("agent_id") or ROOT)
