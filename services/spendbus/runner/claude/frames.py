"""Following the CLI's output: who is calling, whether the agent is working, and how it ended."""

import asyncio
import uuid

from claude_agent_sdk import ClaudeAgentOptions

from spendbus.runner import endings
from spendbus.runner.claude.adapter import Adapter
from spendbus.runner.claude.private import Frame, background_wait_s
from spendbus.runner.notices import ROOT
from spendbus_events.runs import End

_WAKING_S = 2.0


class Frames:
    def __init__(self, adapter: Adapter, options: ClaudeAgentOptions) -> None:
        self.last_result: Frame | None = None
        self.ended_by_agent = False
        self._mid_turn = False
        self._unanswered: set[str] = set()
        self._input_ended = False
        self._tasks_were_stopped = False
        self._adapter = adapter
        self._meter = adapter.meter
        self._wants_subagent_text = options.forward_subagent_text
        self._background_wait_s = background_wait_s(options)
        self._wake_due = False
        self._last_wait: asyncio.TimerHandle | None = None
        self._agents: dict[str | None, str] = {None: ROOT}
        self._in_background: set[str] = set()

    def sending(self, frame: Frame) -> Frame:
        """A prompt gets an id, by which the CLI says when it has been answered."""
        if frame.get("type") == "user":
            frame = frame | {"uuid": frame.get("uuid") or str(uuid.uuid4())}
            self._unanswered.add(frame["uuid"])
        return frame

    def on_input_end(self) -> None:
        self._input_ended = True
        self._finish_if_done()

    def finish(self) -> None:
        """End the run as things stand."""
        if not self._meter.over.is_set():
            ending = self._ending()
            self.ended_by_agent = ending.reason != "budget_exceeded"
            self._meter.finish(ending)
        self._meter.cut(endings.BY_CALLER)

    def _finish_if_done(self) -> None:
        """As in the SDK's query(), background commands are waited for, and so is the turn that their end starts."""
        if self._last_wait:
            self._last_wait.cancel()
        if not self._input_ended or self._unanswered or not self._adapter.idle.is_set():
            return
        wait_s = self._background_wait_s if self._adapter.tasks else _WAKING_S if self._wake_due else 0
        if wait_s == 0 or self._meter.ending or self._meter.notices.root_heard_exhausted:
            self.finish()
        else:
            self._meter.clock.run()
            self._last_wait = asyncio.get_running_loop().call_later(wait_s, self.finish) if wait_s else None

    def _ending(self) -> End:
        result = self.last_result or {}
        if self._mid_turn or self._unanswered or str(result.get("terminal_reason")).startswith("aborted"):
            return endings.BY_CALLER
        if result.get("is_error"):
            return _failure(result)
        if self._tasks_were_stopped and self._adapter.at_sdk_ceiling:  # Its result still says success.
            return endings.failed("budget_exceeded", "SDK error_max_budget_usd: background agents were stopped")
        return endings.COMPLETED

    def see(self, frame: Frame) -> bool:
        """Whether the user gets this frame."""
        match frame.get("type"):
            case "assistant":
                return self._on_assistant(frame)
            case "user":
                self._on_user(frame)
            case "system":
                self._on_system(frame)
            case "result":
                self._on_result(frame)
            case "command_lifecycle" if frame.get("state") in ("completed", "cancelled", "discarded"):
                self._unanswered.discard(frame["command_uuid"])
        self._finish_if_done()
        return True

    def on_exit(self, error: Exception | None) -> bool:
        """Whether the exit was our doing."""
        ours = self._meter.over.is_set()
        failure = endings.failed("runtime_error", f"the Claude CLI ended by itself: {type(error).__name__}")
        if code := getattr(error, "exit_code", None):
            failure = endings.failed("runtime_error", f"the Claude CLI ended by itself, with status {code}")
        self._adapter.lose(failure if error or self._mid_turn else self._ending())
        return ours

    def _on_assistant(self, frame: Frame) -> bool:
        parent, message = frame.get("parent_tool_use_id"), frame["message"]
        if frame.get("error") == "authentication_failed":
            self._fail_sign_in()
        if message.get("model") != "<synthetic>":  # The CLI's own words, which no call produced.
            self._adapter.announce(self._agents.get(parent) or str(parent), message)
            if not self._adapter.gated:
                self._meter.cut(endings.failed("runtime_error", "the Claude CLI does not run the hooks that gate it"))
        # We ask for subagents' text to learn of their last call; the user gets only what they would have.
        unasked = parent and parent not in self._in_background and not self._wants_subagent_text
        return not unasked or any(block["type"] == "tool_use" for block in message["content"])

    def _on_user(self, frame: Frame) -> None:
        agent = self._agents.get(frame.get("parent_tool_use_id"))
        if agent and frame.get("isSynthetic") and self._adapter.calls.answered(agent):
            self._adapter.spawn(self._adapter.check_ungated(agent))

    def _on_system(self, frame: Frame) -> None:
        adapter = self._adapter
        match frame.get("subtype"):
            case "init":
                self._mid_turn, self._wake_due = True, False
                self._meter.note_session(frame["session_id"])
            case "session_state_changed" if frame.get("state") == "idle":
                self._meter.clock.pause()
                adapter.idle.set()
            case "session_state_changed":
                self._meter.clock.run()
                adapter.idle.clear()
            case "task_started":
                adapter.tasks.add(task := frame["task_id"])
                if tool_use := frame.get("tool_use_id"):
                    self._agents[tool_use] = task
                    if frame.get("is_backgrounded"):
                        self._in_background.add(tool_use)
            case "task_notification":
                adapter.tasks.discard(task := frame["task_id"])
                adapter.release(task, cut=frame.get("status") == "stopped")
                self._wake_due = adapter.idle.is_set()
                self._tasks_were_stopped |= frame.get("status") == "stopped"
            # The first refusal may only mean that a token is being renewed. The CLI would go on for minutes.
            case "api_retry" if frame.get("error") == "authentication_failed" and frame.get("attempt", 0) > 1:
                self._fail_sign_in()

    def _on_result(self, frame: Frame) -> None:
        self._mid_turn = False
        self._unanswered.difference_update(frame.get("user_message_uuids") or ())
        self._adapter.empty_turns += not frame.get("num_turns")
        if not frame.get("is_error"):  # As when the user's own hook blocks the call.
            self._adapter.withdraw_root_call()
        if self._adapter.last_word_unchecked and frame.get("structured_output") is None:
            self._meter.enforce()
        self._adapter.release(ROOT, cut=frame.get("terminal_reason") == "aborted_streaming")
        if frame.get("subtype") == "error_max_budget_usd":
            self._meter.stop(endings.failed("budget_exceeded", f"SDK error_max_budget_usd: {_errors(frame)}"))
        refused_wake_up = not frame.get("num_turns") and (frame.get("origin") or {}).get("kind") == "task-notification"
        if not self._meter.over.is_set() and not refused_wake_up:
            self.last_result = frame

    def _fail_sign_in(self) -> None:
        self._meter.gate.leave(self._meter.gate.holds.get(ROOT))  # A refused request is not billed.
        self._meter.cut(endings.sign_in_failed("set ANTHROPIC_API_KEY, or sign in with `claude`"))


def _failure(result: Frame) -> End:
    reason = result.get("terminal_reason") or "agent_error"
    if result.get("subtype") == "success":  # An API error, which the CLI words itself.
        return endings.failed(reason, f"SDK error {result.get('api_error_status') or ''}", result.get("result"))
    return endings.failed(reason, f"SDK {result.get('subtype')}", _errors(result))


def _errors(result: Frame) -> str:
    return "; ".join(result.get("errors") or [])
