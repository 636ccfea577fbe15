"""`spendbus run`."""

import asyncio
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pytimeparse2
from cyclopts import Parameter

from spendbus.cli.arguments import Amount, Pairs, usd_in
from spendbus.cli.live import Display
from spendbus.cli.output import cost_of, inert, print_json, usd
from spendbus.errors import RunStopped, SettingsError
from spendbus.outcome import Outcome
from spendbus.runner import endings
from spendbus.runner.job import Job
from spendbus.runner.meter import Meter
from spendbus.settings import RunSettings, parse_labels, run_settings

Runtime = Literal["claude", "opencode"]


async def run(
    prompt: str | None = None,
    /,
    *,
    runtime: Runtime = "claude",
    model: str | None = None,
    budget: Amount = None,
    max_budget_usd: Amount = None,
    timeout: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    label: Pairs = None,
    thread: str | None = None,
    resume: str | None = None,
    cwd: Path | None = None,
    allowed_tools: str = "",
    permission_mode: str | None = None,
    state_tool: str | None = None,
    prices: Path | None = None,
    on_unpriced: Literal["continue", "stop"] | None = None,
    observe: bool = False,
    json: bool = False,
) -> int:
    """Run an agent under a budget.

    Args:
        prompt: The task. With --resume it may be left out.
        runtime: What runs the agent.
        model: The model, as the runtime names it.
        budget: The budget in US dollars. Default: AGENT_BUDGET_USD, else the SDK's ceiling, else 5.
        max_budget_usd: The SDK's own ceiling, which stops without warning. Default: AGENT_MAX_BUDGET_USD, else none.
        timeout: Such as 90s or 2h. Default: AGENT_TIMEOUT_MS, else an hour.
        label: A label for the run. May be repeated.
        thread: The chat thread that the run belongs to. Its runs share CHAT_THREAD_MAX_COST_USD.
        resume: Continue from the state that this run saved, with a fresh budget.
        cwd: The folder that the agent works in.
        allowed_tools: Tools that need no permission, with commas between.
        permission_mode: Claude's permission mode, such as acceptEdits.
        state_tool: Your own tool that saves state, in place of task_update.
        prices: A TOML file of your own prices. Default: SPENDBUS_PRICES.
        on_unpriced: What to do about a model with no price. Default: continue.
        observe: Record and decide, but never tell or stop the agent for the run's own budget.
        json: Print the outcome as JSON.
    """
    if not (prompt or "").strip() and not resume:
        raise SettingsError('give the agent a task, as in: spendbus run "Fix the tests"')
    if cwd and not cwd.is_dir():
        raise SettingsError(f"--cwd names {str(cwd)!r}, which is not a folder")
    if max_budget_usd and runtime != "claude":
        raise SettingsError("--max-budget-usd is the Claude SDK's own ceiling; use --budget")
    display = Display()
    settings = run_settings(
        usd_in("--max-budget-usd", max_budget_usd),
        budget_usd=usd_in("--budget", budget),
        timeout_s=None if timeout is None else _seconds(timeout),
        labels=parse_labels("--label", label or []),
        prices=prices,
        on_unpriced=on_unpriced,
        observe=observe,
        thread=thread,
        resume=resume,
        state_tool=state_tool,
        on_notice=display.notice if sys.stderr.isatty() else None,
    )
    tools = [name.strip() for name in allowed_tools.split(",") if name.strip()]
    job = Job(prompt or "Continue the task.", model, cwd, tools, permission_mode)
    outcome, result = await attend(runtime, settings, job, display)
    if json:
        print_json(msgspec.to_builtins(outcome) | {"result": result})
    elif result and not (sys.stdout.isatty() and sys.stderr.isatty()):  # On a terminal it has just been shown.
        print(inert(result, lines=True) if sys.stdout.isatty() else result)
    if sys.stderr.isatty() or (_cut_short(outcome) and not json):
        _sum_up(outcome)
    return exit_status(outcome)


async def attend(runtime: Runtime, settings: RunSettings, job: Job, display: Display) -> tuple[Outcome, str | None]:
    """Run a job to its end, which Ctrl-C, SIGTERM or a closed terminal brings on cleanly."""
    meter, task, loop = Meter(settings), asyncio.current_task(), asyncio.get_running_loop()
    headless = import_module(f"spendbus.runner.{runtime}.headless")

    def interrupt() -> None:
        if meter.snapshot is None and task and not meter.over.is_set():
            task.cancel()
        meter.cut(endings.BY_SIGNAL)

    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in signals:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            loop.add_signal_handler(number, interrupt)
    try:
        with display.of(meter):
            result = await headless.run(meter, job, display.activity)
    except RunStopped:  # A shared budget refused the run.
        result = None
    except asyncio.CancelledError:
        raise SystemExit(130) from None
    finally:
        for number in signals:
            loop.remove_signal_handler(number)
    assert meter.outcome
    return meter.outcome, result


def exit_status(outcome: Outcome) -> int:
    if outcome.budget_exceeded or outcome.reason == "unpriced_model":
        return 3
    return {"completed": 0, "timed_out": 124, "interrupted": 130}.get(outcome.state, 1)


def _cut_short(outcome: Outcome) -> bool:
    return outcome.state != "completed" or "exhausted" in outcome.notices


def _sum_up(outcome: Outcome) -> None:
    wrapped_up = outcome.state == "completed" and _cut_short(outcome)
    ending = "wrapped up when told to" if wrapped_up else outcome.error or outcome.state
    line = f"spendbus: {ending} (this run spent {cost_of(outcome)} of its {usd(outcome.budget_usd or 0)})"
    next_step = f"see: spendbus show {outcome.run_id}"
    if outcome.saved_state is not None and _cut_short(outcome):
        next_step = f"continue with: spendbus run --budget {outcome.budget_usd:g} --resume {outcome.run_id}"
    separator = "\n" if sys.stderr.isatty() else "; "
    print(f"{inert(line)}{separator}{next_step}", file=sys.stderr)


def _seconds(text: str) -> float:
    seconds = pytimeparse2.parse(text)
    if not isinstance(seconds, (int, float)) or not seconds > 0:
        raise SettingsError(f"--timeout must be a duration above 0, such as 90s or 2h, not {text!r}")
    return seconds
