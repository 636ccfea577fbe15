"""spendbus.query and spendbus.Client, on the real SDK and CLI."""

import asyncio
import contextlib
import json
import subprocess
import sys
import textwrap

import claude_agent_sdk as sdk
import pytest

import spendbus
from spendbus.simulator.agents import PROMPT, Team
from spendbus.simulator.calls import Billed, Reply
from tests.support.commands import spendbus_json
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = pytest.mark.anyio


async def drain(messages):
    return [message async for message in messages]


def once(tool, arguments):
    return lambda request: Reply("Done.") if request.turn else Reply(tools=[(tool, arguments)])


async def test_a_budget_stop_raises_with_the_outcome(claude):
    provider, heard = claude.script(Team(saves_at="critical", stops_after_saving=False, state="So far")), []
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        await drain(spendbus.query(prompt=PROMPT, options=claude.options(), budget_usd=1, on_notice=heard.append))
    assert (stop.value.outcome.cost_usd, stop.value.outcome.saved_state) == (provider.bill_usd, "So far")
    assert [notice.level for notice in heard] == ["info", "warning", "critical", "exhausted"]
    assert not any(character.isdigit() for character in str(stop.value))


@pytest.mark.parametrize("background", [False, True])
async def test_the_messages_are_those_of_the_bare_sdk(claude, background):
    def kinds(messages):
        talk = [each for each in messages if isinstance(each, (sdk.AssistantMessage, sdk.UserMessage))]
        return sorted(
            (type(each).__name__, bool(each.parent_tool_use_id), type(each.content[0]).__name__) for each in talk
        )

    def script(request):  # The subagent ends well after the root, so that both runs take the same course.
        reply = Team(1, background, root_calls=2, subagent_calls=2)(request)
        return Reply(reply.text, reply.tools, delay_s=0.5 if request.agent != "root" and request.turn else 0)

    claude.script(script)
    bare = await drain(sdk.query(prompt=PROMPT, options=claude.options()))
    claude.script(script)
    governed = await drain(spendbus.query(prompt=PROMPT, options=claude.options()))
    assert kinds(governed) == kinds(bare)
    assert governed[-1].result == bare[-1].result == "Done."


async def test_ten_queries_in_one_process_keep_their_costs_apart(tmp_path, home):
    async def one(number):
        with World(tmp_path / str(number)) as world:
            provider = world.script(Team(root_calls=number + 1, billed=lambda _: Billed(input=number)))
            await drain(run := spendbus.query(prompt=PROMPT, options=world.options()))
            assert (run.outcome.state, run.outcome.cost_usd) == ("completed", provider.bill_usd)
            return run.run_id

    assert len(set(await asyncio.gather(*map(one, range(10))))) == 10


def slow_from_the_third_call(request):
    return Reply("Thinking", delay_s=60) if request.turn == 2 else Team()(request)


async def test_breaking_out_of_the_loop_ends_the_run(claude):
    provider = claude.script(slow_from_the_third_call)
    run = spendbus.query(prompt=PROMPT, options=claude.options())
    async for _ in run:
        await eventually(lambda: len(provider.calls) == 3)
        break
    await eventually(lambda: run.outcome.state != "running")
    await run.aclose()
    assert (run.outcome.state, run.outcome.incomplete, len(provider.calls)) == ("cancelled", True, 3)
    assert 0.06 <= run.outcome.cost_usd < 0.09


async def test_cancelling_the_caller_ends_the_run(claude):
    provider = claude.script(slow_from_the_third_call)
    task = asyncio.create_task(drain(run := spendbus.query(prompt=PROMPT, options=claude.options())))
    await eventually(lambda: len(provider.calls) == 3)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (run.outcome.state, run.outcome.reason, len(provider.calls)) == ("cancelled", "caller", 3)
    assert spendbus_json("show", run.run_id)["cost_usd"] == run.outcome.cost_usd >= 0.06


@pytest.mark.parametrize(("leave_at", "state"), [("AssistantMessage", "cancelled"), ("ResultMessage", "completed")])
def test_a_program_that_breaks_and_exits_at_once_still_records_its_cost(claude, leave_at, state):
    call = ("Bash", {"command": "sleep 30" if leave_at == "AssistantMessage" else "true"})
    provider = claude.script(once(*call))
    program = f"""
        import asyncio, spendbus, claude_agent_sdk as sdk
        options = sdk.ClaudeAgentOptions(env={claude.env}, cwd={str(claude.home)!r}, allowed_tools=["Bash"],
                                         model="claude-sonnet-4-6")
        async def main():
            run = spendbus.query(prompt={PROMPT!r}, options=options)
            print(run.run_id)
            async for message in run:
                if isinstance(message, sdk.{leave_at}):
                    break
        asyncio.run(main())
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, timeout=25)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1), done.stderr
    outcome = spendbus_json("show", done.stdout.strip())
    assert (outcome["state"], outcome["cost_usd"]) == (state, provider.bill_usd)


async def test_an_unread_stream_does_not_freeze_the_gate(claude):
    provider = claude.script(Team())
    async with spendbus.Client(claude.options(include_partial_messages=True), budget_usd=1) as client:
        await client.query(PROMPT)
        await eventually(lambda: client.outcome.state != "running")
        with pytest.raises(spendbus.BudgetExceeded):
            await drain(client.receive_response())
        with pytest.raises(spendbus.BudgetExceeded):
            await client.query("Go on")
    assert client.outcome.cost_usd == provider.bill_usd == 1.17


async def test_a_client_is_one_run_across_turns_clear_and_idle_time(claude):
    provider = claude.script(lambda _: Reply("Done."))
    async with spendbus.Client(claude.options(), timeout_s=3) as client:
        began_s = asyncio.get_running_loop().time()
        for prompt in (PROMPT, "/clear", PROMPT):
            await client.query(prompt)
            await drain(client.receive_response())
        await eventually(lambda: asyncio.get_running_loop().time() > began_s + 3.2)
        await client.query("More")
        await drain(client.receive_response())
    assert (client.outcome.state, client.outcome.cost_usd, provider.bill_usd) == ("completed", 0.09, 0.09)


@pytest.mark.parametrize("fork", [False, True])
async def test_a_resumed_session_does_not_count_its_earlier_spend(claude, fork):
    claude.script(Team(root_calls=3))
    await drain(first := spendbus.query(prompt=PROMPT, options=claude.options()))
    provider = claude.script(Team(root_calls=2))
    options = claude.options(resume=first.outcome.session_id, fork_session=fork)
    messages = await drain(second := spendbus.query(prompt="Go on", options=options))
    assert "Done." in provider.calls[0].request.text
    assert messages[-1].total_cost_usd == pytest.approx(0.15)
    assert (second.outcome.cost_usd, second.outcome.session_id) == (provider.bill_usd, messages[-1].session_id)


async def test_a_streamed_prompt(claude):
    async def prompts():
        for text in (PROMPT, "And more"):
            yield {"type": "user", "message": {"role": "user", "content": text}}
            await eventually(lambda: provider.calls)

    provider = claude.script(lambda _: Reply("Done."))
    await drain(run := spendbus.query(prompt=prompts(), options=claude.options()))
    assert "And more" in provider.calls[-1].request.text
    assert (run.outcome.state, run.outcome.cost_usd) == ("completed", provider.bill_usd)


async def test_the_users_hooks_servers_agents_and_environment_keep_working(claude, monkeypatch, cluster):
    seen = []

    async def hook(given, *_):
        seen.append(given.get("tool_name"))
        return {}

    @sdk.tool("greet", "Greets", {})
    async def greet(_):
        return {"content": [{"type": "text", "text": "hello from the user's server"}]}

    tools = [
        ("mcp__mine__greet", {}),
        ("Bash", {"command": "env"}),
        ("Agent", {"description": "d", "prompt": "[agent:own] Go", "subagent_type": "own", "run_in_background": False}),
        ("Write", {"file_path": str(claude.home / "denied.txt"), "content": "x"}),
    ]
    provider = claude.script(lambda r: Reply(tools=tools) if (r.agent, r.turn) == ("root", 0) else Reply("Done."))
    options = claude.options(
        hooks={"PreToolUse": [sdk.HookMatcher(hooks=[hook])]},
        mcp_servers={"mine": sdk.create_sdk_mcp_server("mine", tools=[greet])},
        agents={"own": sdk.AgentDefinition("Mine", "The user's own subagent prompt")},
        allowed_tools=["mcp__mine__greet", "Bash"],
        env=claude.env | {"MINE": "kept"},
    )
    await drain(spendbus.query(prompt=PROMPT, options=options))
    told = provider.calls[-1].request.text
    assert "hello from the user's server" in told and "MINE=kept" in told
    assert cluster.url not in told and ".nk" not in told
    assert "The user's own subagent prompt" in provider.calls[1].request.text
    assert set(seen) == {name for name, _ in tools}
    assert not (claude.home / "denied.txt").exists()
    assert (list(options.hooks), list(options.mcp_servers)) == (["PreToolUse"], ["mine"])


async def test_servers_from_a_file_stand_beside_the_state_tool(claude, tmp_path):
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"theirs": {"command": "false"}}}))
    claude.script(once("mcp__spendbus__task_update", {"state": "Kept"}))
    run = spendbus.query(prompt=PROMPT, options=claude.options(mcp_servers=config, permission_mode="dontAsk"))
    init = next(each for each in await drain(run) if getattr(each, "subtype", "") == "init")
    assert {server["name"] for server in init.data["mcp_servers"]} == {"theirs", "spendbus"}
    assert run.outcome.saved_state == "Kept"


async def test_max_turns_fails_as_in_the_sdk(claude):
    provider = claude.script(Team())
    with pytest.raises(sdk.ResultError) as error:
        await drain(run := spendbus.query(prompt=PROMPT, options=claude.options(max_turns=2)))
    assert (error.value.subtype, run.outcome.state) == ("error_max_turns", "failed")
    assert (run.outcome.cost_usd, run.outcome.incomplete) == (provider.bill_usd, False)


async def test_a_tool_of_the_users_own_saves_the_state(claude):
    @sdk.tool("checkpoint", "Saves", {"state": str})
    async def checkpoint(_):
        return {"content": []}

    name = "mcp__mine__checkpoint"
    provider = claude.script(lambda r: Reply(tools=[(name, {"state": "Mine"})]) if r.turn < 2 else Reply("Done."))
    servers = {"mine": sdk.create_sdk_mcp_server("mine", tools=[checkpoint])}
    options = claude.options(mcp_servers=servers, allowed_tools=[name])
    await drain(run := spendbus.query(prompt=PROMPT, options=options, budget_usd=0.08, state_tool=name))
    assert f"Save your state with {name} soon" in provider.calls[-1].request.text
    assert "task_update" not in json.dumps(provider.calls[-1].request.body)
    assert json.loads(run.outcome.saved_state) == {"state": "Mine"}


@pytest.mark.parametrize("where", ["options", "settings"])
async def test_a_stop_hook_that_always_blocks_cannot_pass_the_limit(claude, where):
    answer = {"decision": "block", "reason": "Keep going"}

    async def block(*_):
        return answer

    command = {"type": "command", "command": f"echo '{json.dumps(answer)}'"}
    hooks = {
        "options": {"hooks": {"Stop": [sdk.HookMatcher(hooks=[block])]}},
        "settings": {"settings": json.dumps({"hooks": {"Stop": [{"hooks": [command]}]}})},
    }
    provider = claude.script(lambda _: Reply("Done."))
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        await drain(spendbus.query(prompt=PROMPT, options=claude.options(**hooks[where]), budget_usd=0.1))
    assert stop.value.outcome.cost_usd == provider.bill_usd == 0.12
    assert where == "settings" or provider.calls[-1].request.text.count("COST BUDGET CRITICAL") == 1


async def test_recovery_from_max_tokens_is_cut_past_the_limit(claude):
    provider = claude.script(lambda r: Reply("Part", stop_reason="max_tokens", delay_s=30 if r.turn else 0))
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        await drain(spendbus.query(prompt=PROMPT, options=claude.options(), budget_usd=0.02))
    assert len(provider.calls) <= 2 and stop.value.outcome.incomplete


async def test_a_parent_does_not_hold_up_its_nested_subagents(claude):
    def script(request):
        child = {"root": "child", "child": "grandchild"}.get(request.agent)
        task = {"description": "d", "prompt": f"[agent:{child}] Go", "run_in_background": False}
        return Reply(tools=[("Agent", task)]) if child and not request.turn else Reply("Done.")

    provider = claude.script(script)
    await drain(run := spendbus.query(prompt=PROMPT, options=claude.options(), budget_usd=0.2, timeout_s=20))
    assert [call.request.agent for call in provider.calls] == ["root", "child", "grandchild", "child", "root"]
    assert (run.outcome.state, run.outcome.cost_usd) == ("completed", 0.15)


async def test_a_background_command_is_waited_for_as_in_the_sdk(claude):
    provider = claude.script(once("Bash", {"command": "sleep 1; touch built", "run_in_background": True}))
    await drain(run := spendbus.query(prompt=PROMPT, options=claude.options(allowed_tools=["Bash"])))
    assert (claude.home / "built").exists() and "task-notification" in provider.calls[-1].request.news
    assert (run.outcome.state, run.outcome.cost_usd, provider.bill_usd) == ("completed", 0.09, 0.09)


async def test_background_and_detached_commands_die_with_the_run(claude):
    tools = [
        ("Bash", {"command": "sleep 300", "run_in_background": True}),
        ("Bash", {"command": "nohup sleep 300 >/dev/null 2>&1 &"}),
    ]
    claude.script(lambda request: Reply("Done.") if request.turn else Reply(tools=tools))
    async with spendbus.Client(claude.options(allowed_tools=["Bash"])) as client:
        await client.query(PROMPT)
        await drain(client.receive_response())
        await eventually(lambda: sum(each.name() == "sleep" for each in claude.processes()) == 2)
    await eventually(lambda: not claude.processes(), timeout_s=2)
    assert client.outcome.state == "completed"


async def test_bare_mode_is_refused(claude):
    claude.script(Team())
    for options in ({"extra_args": {"bare": None}}, {"env": claude.env | {"CLAUDE_CODE_SIMPLE": "1"}}):
        with pytest.raises(spendbus.RuntimeUnfit, match="bare mode"):
            spendbus.query(prompt=PROMPT, options=claude.options(**options))


async def test_the_state_can_be_saved_in_plan_mode(claude):
    claude.script(once("mcp__spendbus__task_update", {"state": "The plan"}))
    await drain(run := spendbus.query(prompt=PROMPT, options=claude.options(permission_mode="plan")))
    assert run.outcome.saved_state == "The plan"


async def test_a_workflow_agents_failed_call_gives_up_its_hold(claude):
    def script(request):
        if (request.agent, request.turn) == ("root", 0):
            meta = "export const meta = {name: 'w', description: 'd'};"
            return Reply(
                tools=[
                    ("Workflow", {"script": meta + "await parallel([1,2,3].map(i => () => agent(`[agent:w${i}] go`)))"})
                ]
            )
        return Reply(status=400) if request.agent == "w1" else Reply("Done.")

    provider = claude.script(script)
    options = claude.options(allowed_tools=["Workflow"])
    await drain(run := spendbus.query(prompt=PROMPT, options=options, budget_usd=0.7, timeout_s=20))
    assert {"w2", "w3"} < {call.request.agent for call in provider.calls}
    assert (run.outcome.state, run.outcome.cost_usd, run.outcome.incomplete) == ("completed", provider.bill_usd, False)


async def test_a_command_that_runs_as_a_subagent_is_not_held_up_by_the_root(claude):
    (skill := claude.home / ".claude/skills/survey").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: survey\ndescription: d\ncontext: fork\n---\n[agent:skill] Go")
    provider = claude.script(Team(root_calls=1, subagent_calls=3))
    await drain(run := spendbus.query(prompt="/survey", options=claude.options(), budget_usd=0.5, timeout_s=20))
    assert (run.outcome.state, run.outcome.cost_usd) == ("completed", provider.bill_usd)
    assert sum(call.request.agent == "skill" for call in provider.calls) == 3


async def test_a_notice_outlives_a_prompt_that_the_users_hook_blocks(claude):
    async def hook(given, *_):
        return {"decision": "block", "reason": "No"} if given["prompt"] == "Blocked" else {}

    provider = claude.script(lambda _: Reply("Done."))
    options = claude.options(hooks={"UserPromptSubmit": [sdk.HookMatcher(hooks=[hook])]})
    async with spendbus.Client(options, budget_usd=0.039) as client:
        for prompt in (PROMPT, "Blocked", "Allowed"):
            await client.query(prompt)
            await drain(client.receive_response())
    assert [call.request.text.count("COST BUDGET WARNING") for call in provider.calls] == [0, 1]


async def test_a_queued_compaction_does_not_pass_the_limit(claude):
    provider = claude.script(lambda _: Reply("Done.", delay_s=0.5))
    async with spendbus.Client(claude.options(), budget_usd=0.025) as client:
        await client.query(PROMPT)
        await eventually(lambda: provider.calls)
        await client.query("/compact")
        await eventually(lambda: client.outcome.state != "running")
    assert (len(provider.calls), client.outcome.reason) == (1, "budget_exceeded")


@pytest.mark.parametrize(("given", "state"), [({"count": 1}, "completed"), ({"count": "many"}, "failed")])
async def test_structured_output_on_the_crossing_call(claude, given, state):
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    provider = claude.script(lambda _: Reply(tools=[("StructuredOutput", given)]))
    options = claude.options(output_format={"type": "json_schema", "schema": schema})
    with contextlib.suppress(spendbus.BudgetExceeded):
        await drain(run := spendbus.query(prompt=PROMPT, options=options, budget_usd=0.02))
    assert (run.outcome.state, run.outcome.budget_exceeded, len(provider.calls)) == (state, state == "failed", 1)


@pytest.mark.parametrize(("subagents", "background"), [(0, False), (3, False), (3, True)])
async def test_the_sdks_own_ceiling(claude, monkeypatch, subagents, background):
    monkeypatch.setenv("AGENT_MAX_BUDGET_USD", "50")
    provider = claude.script(Team(subagents, background, root_calls=2 if background else None, delay_s=0.02))
    with pytest.raises(spendbus.BudgetExceeded) as stop:
        await drain(spendbus.query(prompt=PROMPT, options=claude.options(), max_budget_usd=0.3, budget_usd=10))
    outcome = stop.value.outcome
    assert outcome.error.startswith("SDK error_max_budget_usd: ") and len(outcome.error) > 30
    assert (outcome.state, outcome.reason) == ("failed", "budget_exceeded")
    assert 0.3 <= outcome.cost_usd <= provider.bill_usd < 0.5
    assert outcome.incomplete or outcome.cost_usd == provider.bill_usd


async def test_the_ceiling_is_forwarded_only_when_set(claude, monkeypatch):
    provider = claude.script(Team(root_calls=1))
    await drain(spendbus.query(prompt=PROMPT, options=claude.options()))
    monkeypatch.setenv("AGENT_MAX_BUDGET_USD", "7")
    await drain(run := spendbus.query(prompt=PROMPT, options=claude.options()))
    assert ["USD budget" in call.request.text for call in provider.calls] == [False, True]
    assert run.outcome.budget_usd == 7


async def test_a_cli_that_cannot_report_usage_is_refused(claude, tmp_path):
    (cli := tmp_path / "old-claude").write_text(
        f"#!{sys.executable}\n"
        + textwrap.dedent("""
            import json, sys
            for frame in map(json.loads, sys.stdin):
                answer = {"subtype": "success", "response": {"hook_on_failure_supported": True}}
                if frame["request"]["subtype"] != "initialize":
                    answer = {"subtype": "error", "error": "Unsupported control request"}
                answer["request_id"] = frame["request_id"]
                print(json.dumps({"type": "control_response", "response": answer}), flush=True)
        """)
    )
    cli.chmod(0o755)
    claude.script(Team())
    with pytest.raises(spendbus.RuntimeUnfit, match="cannot report live usage"):
        await drain(run := spendbus.query(prompt=PROMPT, options=claude.options(cli_path=cli)))
    assert run.outcome is None
