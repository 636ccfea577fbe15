"""A team of agents that goes through the real Gate in virtual time, so that a run takes a millisecond or two."""

import asyncio
import itertools
import random
import selectors
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from spendbus.runner.gate import Gate
from spendbus_events.limits import Limits
from tests.support import real_costs

DRAWS = ("independent", "sequences")


@dataclass(frozen=True)
class Step:
    cost_nano_usd: int
    call_s: float
    tools_s: float


@dataclass
class Result:
    billed_nano_usd: int = 0
    duration_s: float = 0.0
    started_late: bool = False
    """A call started when the bill, calls in flight included, had reached the hard limit."""
    root_could_save: bool = False
    """The root got a call after the budget was seen to be exhausted."""


@cache
def _pool(draw: str) -> list[list[int]]:
    return real_costs.sessions_nano_usd() if draw == "sequences" else [[cost] for cost in real_costs.calls_nano_usd()]


def steps(draw: str, seed: str) -> Iterator[Step]:
    """One agent's calls, without end: drawn one by one, or a whole transcript at a time."""
    chance = random.Random(seed)
    pool = _pool(draw)
    while True:
        for cost in chance.choice(pool):
            yield Step(cost, 5 * chance.lognormvariate(0, 0.7), 0.5 * chance.lognormvariate(0, 1))


def endless_team(draw: str, seed: int, subagents: int) -> list[Iterable[Step]]:
    """The root, and then its subagents."""
    return [steps(draw, f"{seed}:{number}") for number in range(subagents + 1)]


def team_under(draw: str, seed: int, subagents: int, total_nano_usd: int) -> list[list[Step]]:
    """A root of two calls, and subagents that take calls in turn until the next would reach the total."""
    root, *others = endless_team(draw, seed, subagents)
    team = [list(itertools.islice(root, 2)), *([] for _ in others)]
    spent_nano_usd = sum(step.cost_nano_usd for step in team[0])
    for own, source in itertools.cycle(zip(team[1:], others, strict=True)):
        step = next(source)
        spent_nano_usd += step.cost_nano_usd
        if spent_nano_usd >= total_nano_usd:
            break
        own.append(step)
    return team


def simulate(team: list[Iterable[Step]], limits: Limits, *, background: bool = False) -> Result:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(_run(team, limits, background))


async def _run(team: list[Iterable[Step]], limits: Limits, background: bool) -> Result:
    gate, result, seen_nano_usd = Gate(limits), Result(), 0

    async def work(name: str, own: Iterable[Step]) -> None:
        nonlocal seen_nano_usd
        for step in own:
            if not await gate.enter(name, root=name == "root"):
                return
            result.started_late |= result.billed_nano_usd >= limits.hard_nano_usd
            result.root_could_save |= name == "root" and seen_nano_usd >= limits.budget_nano_usd
            result.billed_nano_usd += step.cost_nano_usd
            await asyncio.sleep(step.call_s)
            seen_nano_usd += step.cost_nano_usd
            gate.count(step.cost_nano_usd)
            gate.leave(gate.holds[name])
            await asyncio.sleep(step.tools_s)

    root = iter(team[0])
    await work("root", itertools.islice(root, 1))
    others = asyncio.gather(*(work(str(number), own) for number, own in enumerate(team[1:])))
    if not background:
        await others
    await work("root", root)
    await others
    result.duration_s = asyncio.get_running_loop().time()
    return result


class _Selector(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every agent waits at the gate"
        self.now_s += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    """Where another loop would sleep, this one moves its clock."""

    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now_s
