"""`spendbus budget`."""

from collections.abc import Iterator
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from cyclopts import App, Parameter

from spendbus import budgets
from spendbus.cli.arguments import Amount, Pairs, usd_in
from spendbus.cli.output import print_json, print_table, say, usd
from spendbus.operate import operator_bus
from spendbus.policy.budget_log import BudgetLog
from spendbus.policy.standing import BudgetStatus
from spendbus.settings import parse_labels

app = App(name="budget", help="Manage budgets that many runs share.")

For = Annotated[str | None, Parameter(name="--for", metavar="VALUE", help="One value of the --per label.")]
Json = Annotated[bool, Parameter(help="Print JSON.")]
_COPIES_SHOWN = 50


@app.command(name="set", sort_key=0)
async def set_(
    name: str,
    /,
    *,
    limit: Amount = None,
    match: Pairs = None,
    per: str | None = None,
    window: Literal["day", "week", "month", "none"] | None = None,
    tz: str | None = None,
    grace: Annotated[int | None, Parameter(metavar="PERCENT")] = None,
    observe: Annotated[bool | None, Parameter(negative="--no-observe")] = None,
    on_unpriced: Literal["continue", "stop"] | None = None,
    value: For = None,
    json: Json = False,
) -> None:
    """Make a budget, or change one. What you leave out stays as it is.

    Args:
        name: The budget's name.
        limit: The limit in US dollars.
        match: Only runs with this label count. May be repeated. Default: every run.
        per: Give each value of this label a copy of its own.
        window: When it starts again from zero. Default: none.
        tz: The window's time zone, such as Europe/Berlin. Default: UTC.
        grace: How far past the limit running agents may go to save their work. Default: 15.
        observe: Count and raise notices, but never tell or stop an agent.
        on_unpriced: What to do about a run that uses a model with no price. Default: continue.
    """
    # A mistyped name makes a budget, and by default it holds every run.
    announce = not json and value is None and not await _exists(name)
    status = await budgets.set(
        name,
        limit_usd=usd_in("--limit", limit),
        match=None if match is None else parse_labels("--match", match),
        per=per,
        window=window,
        tz=tz,
        grace_percent=grace,
        observe=observe,
        on_unpriced=on_unpriced,
        value=value,
    )
    if announce:
        say(f"Made a new budget, for {_matches(status)}.")
    _print(status, json)


async def _exists(name: str) -> bool:
    async with operator_bus() as bus:
        return name in (await BudgetLog(bus).refresh()).budgets


@app.command(name="list", sort_key=1)
async def list_(*, json: Json = False) -> None:
    """List the budgets."""
    found = await budgets.list()
    if json:
        print_json(found)
    elif found:
        rows = [(s.name, _spent(s), _limit(s), _state(s), _resets(s), _matches(s)) for s in found]
        print_table(("BUDGET", "SPENT", "LIMIT", "STATE", "RESETS", "MATCHES"), rows, right=(1, 2))
    else:
        say("No budgets yet. Make one with: spendbus budget set NAME --limit USD")


@app.command(sort_key=2)
async def show(name: str, /, *, value: For = None, json: Json = False) -> None:
    """Show a budget in its present window."""
    _print(await budgets.show(name, value=value), json)


@app.command(sort_key=3)
async def pause(name: str, /, *, json: Json = False) -> None:
    """Freeze a budget: running agents wait before their next call, and new runs are refused."""
    _print(await budgets.pause(name), json)


@app.command(sort_key=4)
async def resume(name: str, /, *, json: Json = False) -> None:
    """Let a paused budget be spent again."""
    _print(await budgets.resume(name), json)


@app.command(sort_key=5)
async def remove(name: str, /, *, value: For = None) -> None:
    """Remove a budget, or with --for, one value's own limit."""
    await budgets.remove(name, value=value)
    say(f"Removed the budget {name}." if value is None else f"{value} now has the usual limit of {name}.")


def _print(status: BudgetStatus, json: bool) -> None:
    if json:
        return print_json(status)
    print_table(None, _facts(status))
    if status.copies:
        print()
        rows = [
            (
                "(none)" if each.value is None else each.value,
                usd(each.spent_usd),
                usd(each.limit_usd),
                " ".join(each.notices),
            )
            for each in status.copies[:_COPIES_SHOWN]
        ]
        print_table(((status.per or "").upper(), "SPENT", "LIMIT", "NOTICES"), rows, right=(1, 2))
    if len(status.copies) > _COPIES_SHOWN:
        say(f"{len(status.copies) - _COPIES_SHOWN:,} more; use --for VALUE or --json")
    return None


def _facts(status: BudgetStatus) -> Iterator[tuple[str, str]]:
    facts = {
        "budget": status.name + (f" for {status.value}" if status.value is not None else ""),
        "spent": _spent(status),
        "limit": f"{_limit(status)}, and {status.grace_percent}% grace",
        "state": _state(status),
        "matches": _matches(status),
        "resets": _resets(status) + (f" (each {status.window})" if status.window else ""),
        "notices": "" if status.copies else " ".join(status.notices),
    }
    return ((name, text) for name, text in facts.items() if text)


def _spent(status: BudgetStatus) -> str:
    return usd(status.spent_usd) + (" in all" if status.copies else "")


def _limit(status: BudgetStatus) -> str:
    return usd(status.limit_usd) + (f" per {status.per}" if status.per and status.value is None else "")


def _state(status: BudgetStatus) -> str:
    if status.paused or status.observe:
        return "paused" if status.paused else "observing"
    if status.copies:
        spent = sum(each.spent_usd >= each.limit_usd for each in status.copies)
        return f"{spent} of {len(status.copies)} exhausted" if spent else "open"
    return "exhausted" if status.spent_usd >= status.limit_usd else "open"


def _resets(status: BudgetStatus) -> str:
    return f"{status.resets_at.astimezone(ZoneInfo(status.tz)):%Y-%m-%d %H:%M %Z}" if status.resets_at else "never"


def _matches(status: BudgetStatus) -> str:
    return " ".join(f"{key}={value}" for key, value in status.match.items()) or "every run"
