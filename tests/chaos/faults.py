"""The faults. Each is drawn from the seed alone, does its harm, waits, and undoes it."""

import asyncio
import random
import signal
from typing import NamedTuple

from spendbus.bus import streams
from tests.chaos.deployment import HOSTS, SERVERS, SERVICES, WORKERS

_LONG_S = 10
"""Enough for a connection to be given up and a lease to be taken back."""


class Fault(NamedTuple):
    kind: str
    seconds: float
    seed: int

    async def strike(self, deployment):
        """Gives what it struck."""
        return await _KINDS[self.kind](deployment, random.Random(self.seed), self.seconds)


def plan(seed, count):
    """Every kind comes once before any comes again. Every twelfth fault is long."""
    dice, kinds = random.Random(seed), []
    while len(kinds) < count:
        kinds += dice.sample(list(_KINDS), len(_KINDS))
    return [
        Fault(kind, _LONG_S if number % 12 == 0 else dice.uniform(1, 3), dice.getrandbits(32))
        for number, kind in enumerate(kinds[:count], 1)
    ]


async def _down(deployment, names, seconds, **how):
    deployment.kill(*names, **how)
    await asyncio.sleep(seconds)
    deployment.start(*names)
    return names


async def _paused(deployment, name, seconds):
    deployment.processes[name].send_signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    deployment.processes[name].send_signal(signal.SIGCONT)
    return [name]


async def _apart(deployment, side, others, seconds):
    deployment.network.cut(side, [host for host in others if host not in side])
    await asyncio.sleep(seconds)
    deployment.network.heal(side)
    return side


async def _a_leader(deployment, dice):
    return await deployment.leader(dice.choice([streams.EVENTS, streams.EVENTS, streams.SNAPSHOTS, streams.POOLS]))


async def kill_service(deployment, dice, seconds):
    return await _down(deployment, dice.sample(SERVICES, dice.choice([1, 1, 2, 4])), seconds)


async def replace_replica(deployment, dice, seconds):
    process = deployment.processes[name := dice.choice(SERVICES)]
    process.terminate()
    for _ in range(150):
        if process.poll() is not None:
            break
        await asyncio.sleep(0.1)
    if process.returncode not in (0, -signal.SIGTERM):  # One that is still loading has no handler yet.
        deployment.problems.append(f"drain: after SIGTERM {name} had the status {process.returncode}")
    return await _down(deployment, [name], seconds / 2)


async def kill_leader(deployment, dice, seconds):
    return await _down(deployment, [await _a_leader(deployment, dice)], seconds)


async def kill_all_servers(deployment, _, seconds):
    return await _down(deployment, SERVERS, seconds)


async def kill_runners(deployment, dice, seconds):
    return await _down(deployment, [dice.choice(WORKERS)], seconds / 2, with_disk=dice.random() < 0.4)


async def pause_server(deployment, dice, seconds):
    return await _paused(deployment, await _a_leader(deployment, dice), seconds)


async def pause_client(deployment, dice, seconds):
    return await _paused(deployment, dice.choice(SERVICES + WORKERS), seconds)


async def isolate_leader(deployment, dice, seconds):
    """From the other servers only, so that its clients go on talking to it."""
    return await _apart(deployment, [await _a_leader(deployment, dice)], SERVERS, seconds)


async def isolate_client(deployment, dice, seconds):
    return await _apart(deployment, [dice.choice(HOSTS[len(SERVERS) :])], SERVERS, seconds)


async def split_network(deployment, dice, seconds):
    side = [dice.choice(SERVERS), dice.choice(["services1", "services2"]), dice.choice(WORKERS)]
    return await _apart(deployment, side, HOSTS, seconds)


_KINDS = {
    kind.__name__: kind
    for kind in (
        kill_service,
        replace_replica,
        kill_leader,
        kill_all_servers,
        kill_runners,
        pause_server,
        pause_client,
        isolate_leader,
        isolate_client,
        split_network,
    )
}
