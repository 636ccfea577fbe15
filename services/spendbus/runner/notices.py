"""Which notices each agent has yet to hear."""

from spendbus_events.decisions import Notice

ROOT = "root"
_TO_SUBAGENTS = " You are a subagent: finish by reporting what you have, and leave the saving to the main agent."


class Notices:
    def __init__(self) -> None:
        self._issued: list[Notice] = []
        self._heard = {ROOT: 0}
        self._root_heard_before = 0

    def add(self, notice: Notice) -> None:
        self._issued.append(notice)

    def meet(self, agent: str) -> None:
        """An agent that starts late hears only where things stand."""
        self._heard.setdefault(agent, max(0, len(self._issued) - 1))

    def take(self, agent: str) -> list[Notice]:
        due = self._issued[self._heard[agent] :]
        if agent == ROOT:
            self._root_heard_before = self._heard[ROOT]
        self._heard[agent] = len(self._issued)
        return due

    def put_back(self) -> None:
        """The root's last call was never made, so what it took is still due."""
        self._heard[ROOT] = self._root_heard_before

    @property
    def root_heard_exhausted(self) -> bool:
        return any(notice.level == "exhausted" for notice in self._issued[: self._heard[ROOT]])


def text_for(agent: str, notice: Notice) -> str:
    return notice.text if agent == ROOT else notice.text + _TO_SUBAGENTS
