"""How the bus and the services are."""

from msgspec import Struct

from spendbus.bus import lag, streams
from spendbus.bus.connection import Bus
from spendbus.errors import BusError
from spendbus_events import subjects

_MOST_LAG = 10_000
_PING_S = 1.0


class Service(Struct, frozen=True):
    healthy: bool
    lag: int | None = None
    """The messages that it has yet to finish."""


class Status(Struct, kw_only=True):
    mode: str
    nats_url: str | None = None
    websocket_url: str | None = None
    metrics_url: str | None = None
    dashboard_url: str | None = None
    services: dict[str, Service]
    events: int | None = None
    set_aside: int | None = None
    problems: list[str] = []


def not_running() -> Status:
    return Status(mode="embedded", services=dict.fromkeys(streams.SERVICES, Service(healthy=False)))


async def status(bus: Bus, mode: str, websocket_url: str | None = None) -> Status:
    web_url = await _answer(bus, "web")
    found = Status(
        mode=mode,
        dashboard_url=web_url,
        metrics_url=web_url and f"{web_url}/metrics",
        nats_url=str(bus.address),
        websocket_url=websocket_url,
        services={name: Service(bool(await _answer(bus, name)), await lag.of(bus, name)) for name in streams.SERVICES},
        events=(await streams.state(bus, streams.EVENTS))["messages"],
        set_aside=(await streams.state(bus, streams.SET_ASIDE))["messages"],
    )
    for name, service in found.services.items():
        if not service.healthy:
            found.problems.append(f"no {name} service answers; start `spendbus serve {name}`")
        elif (service.lag or 0) > _MOST_LAG:
            found.problems.append(f"the {name} service is {service.lag:,} messages behind; add a replica")
    found.problems += await _trouble_in_streams(bus)
    return found


async def _trouble_in_streams(bus: Bus) -> list[str]:
    problems = []
    for name in streams.ALL:
        info = await bus.api(f"STREAM.INFO.{name}")
        if behind := [each["name"] for each in info.get("cluster", {}).get("replicas", []) if each.get("offline")]:
            problems.append(f"{name} has lost its copy on {', '.join(behind)}; bring that server back")
    return problems


async def _answer(bus: Bus, service: str) -> str | None:
    try:
        return (await bus.ask(f"{subjects.HEALTH}.{service}", timeout_s=_PING_S)).decode()
    except BusError:
        return None
