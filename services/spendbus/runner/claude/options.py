"""The user's ClaudeAgentOptions, with what governing needs added to a copy."""

import os
import uuid
from dataclasses import replace
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, ToolAnnotations, create_sdk_mcp_server, tool

from spendbus.errors import RuntimeUnfit
from spendbus.runner import saving
from spendbus.runner.claude.hooks import LONGEST_WAIT_MS, Hooks
from spendbus.runner.meter import Meter

_SERVER = "spendbus"
STATE_TOOL = f"mcp__{_SERVER}__{saving.TOOL}"


def governed(options: ClaudeAgentOptions, meter: Meter, hooks: Hooks) -> ClaudeAgentOptions:
    environment = {
        # The CLI's watchdog for background agents would count the wait for a hold.
        "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": str(min(round(meter.settings.timeout_s * 1000), LONGEST_WAIT_MS)),
        **options.env,
        **meter.agent_environment,
    }
    simple = (os.environ | environment).get("CLAUDE_CODE_SIMPLE", "")
    if "bare" in options.extra_args or simple.strip().lower() in ("1", "true", "yes", "on"):
        raise RuntimeUnfit(
            "Claude's bare mode runs no hooks, so it cannot be governed; drop --bare and CLAUDE_CODE_SIMPLE"
        )
    resumed = options.resume or options.continue_conversation or options.extra_args.keys() & _SESSION_FLAGS
    options = replace(
        options,
        hooks=hooks.beside(options.hooks),
        env=environment,
        max_budget_usd=meter.settings.sdk_ceiling_usd,
        forward_subagent_text=True,
        session_id=options.session_id or (None if resumed else str(uuid.uuid4())),
    )
    return options if meter.settings.state_tool else _with_state_tool(options, meter)


_SESSION_FLAGS = {"resume", "continue", "from-pr", "session-id"}


def _with_state_tool(options: ClaudeAgentOptions, meter: Meter) -> ClaudeAgentOptions:
    # It changes nothing of the user's, and only a tool that says so may be called in plan mode.
    @tool(saving.TOOL, saving.DESCRIPTION, saving.SCHEMA, ToolAnnotations(readOnlyHint=True))
    async def save(arguments: dict[str, Any]) -> dict[str, Any]:
        meter.save_state(arguments["state"])
        return {"content": [{"type": "text", "text": saving.SAVED}]}

    # Loaded up front, or saving would first cost a call to find the tool.
    server: Any = {**create_sdk_mcp_server(_SERVER, tools=[save]), "alwaysLoad": True}
    servers, extra_args = options.mcp_servers, options.extra_args
    if not isinstance(servers, dict):  # A file or a JSON string, which the CLI takes beside ours.
        servers, extra_args = {}, extra_args | {"mcp-config": str(servers)}
    return replace(
        options,
        mcp_servers=servers | {_SERVER: server},
        extra_args=extra_args,
        allowed_tools=[*options.allowed_tools, STATE_TOOL],
    )
