"""What spendbus assumes of the SDK and its CLI, on the bare SDK, so that an upgrade fails here first."""

import inspect
import json

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

import spendbus
from spendbus.runner.claude.usage import totals_in
from spendbus.simulator.agents import PROMPT, Team
from spendbus.simulator.calls import MODEL, Billed

pytestmark = pytest.mark.anyio


async def run(claude, **options):
    async with sdk.ClaudeSDKClient(claude.options(**options)) as client:
        await client.query(PROMPT)
        messages = [message async for message in client.receive_response()]
        answer = await client._query._send_control_request({"subtype": "get_usage", "skip_behaviors": True})
    return messages, totals_in(answer)


async def test_get_usage_is_the_bill_and_the_messages_are_not(claude):
    billed = Billed(cache_write_5m=7, cache_write_1h=5)
    provider = claude.script(Team(2, root_calls=2, subagent_calls=2, billed=lambda _: billed))
    messages, totals = await run(claude)
    usage = totals[MODEL]
    assert (usage.cost_usd, usage.cost_basis) == (pytest.approx(provider.bill_usd), "list")
    assert (usage.tokens.cache_write_5m, usage.tokens.cache_write_1h) == (6 * 7, 6 * 5)
    assert sum(each.usage["output_tokens"] for each in messages if isinstance(each, sdk.AssistantMessage)) < 100


async def test_an_unknown_models_cost_is_flagged_as_a_guess(claude):
    claude.script(Team(root_calls=1))
    _, totals = await run(claude, model="mystery-1")
    assert totals["mystery-1"].cost_basis == "unknown" and totals["mystery-1"].cost_usd > 0


async def test_only_additional_context_reaches_the_model(claude):
    async def hook(*_):
        context = {"hookEventName": "PostToolBatch", "additionalContext": "in-context"}
        return {"systemMessage": "in-system-message", "hookSpecificOutput": context}

    provider = claude.script(Team(root_calls=2))
    await run(claude, hooks={"PostToolBatch": [sdk.HookMatcher(hooks=[hook])]})
    assert "in-context" in provider.calls[1].request.news and "in-system-message" not in provider.calls[1].request.text


async def test_the_private_parts_are_where_they_were(claude):
    claude.script(Team())
    assert list(inspect.signature(sdk.ClaudeSDKClient._connect_inner).parameters) == ["self", "prompt", "actual_prompt"]
    assert list(inspect.signature(SubprocessCLITransport._build_command).parameters) == ["self"]
    async with sdk.ClaudeSDKClient(claude.options()) as client:
        query = client._query
        assert query._message_send._stream.statistics().max_buffer_size == 100
        assert query._message_receive.statistics().open_send_streams == 1
        assert not query._read_task.done() and client._transport._process.returncode is None


async def test_ending_by_sigterm_completes_the_transcript(claude):
    provider = claude.script(Team(root_calls=2))
    async for _ in spendbus.query(prompt=PROMPT, options=claude.options()):
        pass
    [transcript] = claude.home.glob(".claude/projects/*/*.jsonl")
    lines = [json.loads(line) for line in transcript.read_text().splitlines()]
    assert sum(line["type"] == "assistant" for line in lines) == len(provider.calls)
    assert any(line["type"] == "cost-state" for line in lines)
