"""A job on Claude."""

from contextlib import suppress
from typing import Any, cast, get_args

from claude_agent_sdk import (
    AssistantMessage,
    ClaudeAgentOptions,
    ClaudeSDKError,
    PermissionMode,
    TextBlock,
    ToolUseBlock,
)

from spendbus.errors import RunStopped, RuntimeUnfit, SettingsError
from spendbus.runner.claude.client import Client
from spendbus.runner.claude.query import Query
from spendbus.runner.job import Activity, Job, Show
from spendbus.runner.meter import Meter

_MODES = get_args(PermissionMode)


async def run(meter: Meter, job: Job, show: Show) -> str | None:
    """The agent's last answer. How the run ended is on the meter."""
    if job.permission_mode not in (None, *_MODES):
        raise SettingsError(f"--permission-mode must be one of {', '.join(_MODES)}, not {job.permission_mode!r}")
    complaints: list[str] = [""]
    options = ClaudeAgentOptions(
        model=job.model,
        cwd=job.cwd,
        allowed_tools=job.allowed_tools,
        permission_mode=cast(Any, job.permission_mode),
        env=job.env,
        system_prompt={"type": "preset", "preset": "claude_code"},
        stderr=lambda line: complaints.__setitem__(0, line),
    )
    client = Client.on(meter, options)
    try:
        with suppress(RunStopped):
            async for message in Query(client, job.prompt):
                if isinstance(message, AssistantMessage) and not message.error:
                    _show(message, show)
    except ClaudeSDKError as error:
        if meter.snapshot is None:
            raise RuntimeUnfit(f"the Claude CLI did not start: {complaints[0] or error}") from error
    result = client.last_result
    return result.get("result") if result and not result.get("is_error") else None


def _show(message: AssistantMessage, show: Show) -> None:
    subagent = message.parent_tool_use_id is not None
    for block in message.content:
        if isinstance(block, TextBlock):
            show(Activity("text", block.text, subagent))
        elif isinstance(block, ToolUseBlock):
            show(Activity.of_tool(block.name.rpartition("__")[2], block.input, subagent))
