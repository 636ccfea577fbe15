"""A process of metered runs. Its journal is the bill: a call is written there before it is made.

As a program: FOLDER NAME SEED. It starts runs until the folder holds a file named `stop`.
"""

import asyncio
import hashlib
import itertools
import json
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import spendbus
from spendbus.bus.connection import Bus
from spendbus.errors import BusError

SLOTS = 4
DEAREST_NANO_USD = 50_000_000
GROUP_S = 10


class Worker:
    def __init__(self, folder, name):
        self._folder = folder
        self._journal = (folder / f"{name}.journal").open("ab", buffering=0)
        self._spent = set()
        self._calls = itertools.count()

    def note(self, kind, run, **fields):
        self._journal.write(json.dumps({"kind": kind, "run": run, "at_s": time.time(), **fields}).encode() + b"\n")

    def witness(self):
        """Note each acknowledgement as it comes off the wire."""
        append = Bus.append

        async def noting(bus, writes):
            positions = await append(bus, writes)
            for write, position in zip(writes, positions, strict=True):
                if position:
                    event, digest = json.loads(write.data), hashlib.sha256(write.data).hexdigest()
                    cost = event["data"].get("cost_nano_usd") or 0
                    self.note("ack", event["subject"], id=event["id"], position=position, sha256=digest, cost=cost)
            return positions

        Bus.append = noting

    async def slot(self, dice):
        while not (self._folder / "stop").exists():
            try:
                await self._run(dice)
            except BusError as error:
                self.note("unstarted", None, error=str(error))
                await asyncio.sleep(0.5)

    async def _run(self, dice):
        offered = {"team": (self._folder / "team").read_text(), "group": str(int(time.time() // GROUP_S))}
        labels = {key: value for key, value in offered.items() if value not in self._spent and dice.random() < 0.7}
        labels |= {"grouped": "yes"} if "group" in labels else {}
        budget_usd, lanes, heard = dice.choice([0.1, 0.2, 5, 5]), dice.choice([1, 1, 2]), []

        def on_notice(notice):
            scope = notice.budget and notice.budget.scope
            heard.append([notice.level, scope and scope.name, scope and scope.value])

        run = None
        try:
            async with spendbus.meter(budget_usd=budget_usd, labels=labels, on_notice=on_notice) as run:
                self.note("start", run.run_id, labels=labels, budget=round(budget_usd * 1e9))
                async with asyncio.TaskGroup() as group:
                    for _ in range(lanes):
                        group.create_task(self._lane(run, dice))
            outcome = run.outcome
        except spendbus.RunStopped as stop:
            outcome = stop.outcome
            if not run:
                self._spent |= {value for value in labels.values() if f"'{value}'" in outcome.error}
        self.note("end", outcome.run_id, state=outcome.state, reason=outcome.reason, heard=heard)

    async def _lane(self, run, dice):
        for _ in range(dice.randint(2, 7)):
            async with run.call(max_cost_usd=DEAREST_NANO_USD / 1e9) as call:
                number, cost = next(self._calls), dice.randint(5_000, DEAREST_NANO_USD // 1000) * 1000
                self.note("bill", run.run_id, call=number, cost=cost, told=call.notices)
                await asyncio.sleep(dice.uniform(0.05, 0.3))
                call.record(model="chaos", usage={"input_tokens": 10, "output_tokens": 1}, cost_usd=cost / 1e9)
                self.note("recorded", run.run_id, call=number)


async def _main(folder, name, seed):
    worker = Worker(Path(folder), name)
    worker.witness()
    await asyncio.gather(*(worker.slot(random.Random(f"{seed} {name} {slot}")) for slot in range(SLOTS)))
    with suppress(spendbus.RunStopped):  # The next command on a host delivers the outboxes left there.
        async with spendbus.meter():
            pass


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
