"""The HTTP API and the page's files. docs/dashboard.md describes the routes."""

import asyncio
import time
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from cachetools import TTLCache
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from spendbus import operate
from spendbus.errors import BusError, SettingsError, UnknownRun
from spendbus.ledger import store
from spendbus.ledger.timeline import timeline
from spendbus.outcome import outcome_of
from spendbus.policy.standing import status_of
from spendbus.settings import parse_labels
from spendbus.web import burn
from spendbus.web.access import Access, Guard
from spendbus.web.feed import Feed
from spendbus.web.view import MODEL
from spendbus_events.snapshots import BUCKET_S

T = TypeVar("T")

_STATIC = Path(__file__).with_name("static")
_RANGES = {"6h": (BUCKET_S, 24), "24h": (3600, 24), "7d": (6 * 3600, 28), "30d": (24 * 3600, 30)}
_COPIES = 5
_MOST_STEPS = 2000


class _Page(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50
    cursor: Annotated[int, Meta(ge=0)] | None = None


class _RunsQuery(_Page, forbid_unknown_fields=True):
    state: Literal["all", "running", "ended"] = "all"
    label: str = ""


class _SpendQuery(Struct, forbid_unknown_fields=True):
    by: Annotated[str, Meta(pattern="^(model|label:.+)$")] = MODEL
    range: Literal["6h", "24h", "7d", "30d"] = "24h"
    utc_offset_min: Annotated[int, Meta(ge=-1440, le=1440, multiple_of=15)] = 0


class _Api:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # Every open page asks for these each second, so they share an answer.
        self._answers: TTLCache[object, object] = TTLCache(256, 0.5)
        self._one_at_a_time = asyncio.Lock()

    async def session(self, request: Request) -> Response:
        return _json({"may_abort": request.scope["may_abort"]})

    async def runs(self, request: Request) -> Response:
        query, view = _query(request, _RunsQuery), self._feed.view
        labels = parse_labels("label", request.query_params.getlist("label"))
        found = view.newest(query.cursor, labels)
        if query.state != "all":
            found = (each for each in found if (each[0] in view.live) == (query.state == "running"))
        page = list(
            islice(found, min(query.limit + 1, len(view.live)) if query.state == "running" else query.limit + 1)
        )
        shown = {run_id: view.live.get(run_id) for run_id, _ in page[: query.limit]}
        if ended := [run_id for run_id, run in shown.items() if run is None]:
            shown.update(zip(ended, await store.snapshots(self._feed.link[0], ended), strict=True))
        cursor = page[query.limit - 1][1].position if len(page) > query.limit else None
        return _json({"runs": [outcome_of(run, None) for run in shown.values() if run], "next_cursor": cursor})

    async def run(self, request: Request) -> Response:
        run, events = await store.with_events(self._feed.link[0], request.path_params["run_id"])
        steps = timeline(events)
        every = 1 + len(steps) // _MOST_STEPS
        steps = [
            step for index, step in enumerate(steps) if step.kind != "spend" or (len(steps) - 1 - index) % every == 0
        ]
        return _json(msgspec.to_builtins(outcome_of(run, None)) | {"timeline": steps})

    async def abort(self, request: Request) -> Response:
        bus, run_id = self._feed.link[0], request.path_params["run_id"]
        if end := (await store.refolded(bus, run_id)).end:
            return _json({"error": f"run {run_id} has already ended: {end.state}"}, 409)
        await operate.request_abort(bus, run_id, f"dashboard@{request.client.host if request.client else 'unknown'}")
        return _json({"run_id": run_id}, 202)

    async def spend(self, request: Request) -> Response:
        query = _query(request, _SpendQuery)
        if (answer := self._answers.get(key := msgspec.structs.astuple(query))) is None:
            (step_s, steps), offset_s = _RANGES[query.range], query.utc_offset_min * 60
            start_s = ((int(time.time()) + offset_s) // step_s - steps + 1) * step_s - offset_s
            answer = self._answers[key] = self._feed.view.spend(query.by, start_s, step_s, steps)
        return _json(answer)

    async def budgets(self, request: Request) -> Response:
        page = _query(request, _Page)
        async with self._one_at_a_time:
            if (answer := self._answers.get(key := (page.cursor, page.limit))) is None:
                answer = self._answers[key] = await self._budgets(page.cursor or 0, page.limit)
        return _json(answer)

    async def _budgets(self, first: int, count: int) -> dict[str, Any]:
        bus, log = self._feed.link
        catalogue, now_s = await log.refresh(), time.time()
        rates, rows = burn.rates(self._feed.view, catalogue, now_s) if catalogue.budgets else {}, []
        for name in sorted(catalogue.budgets)[first : first + count]:
            status = await status_of(bus, catalogue.budgets[name])
            shown: list[Any] = status.copies[:_COPIES] or [cast(Any, status)]
            copies = [
                msgspec.to_builtins(copy)
                | msgspec.to_builtins(
                    burn.burn(
                        rates.get((name, copy.value), 0), copy.limit_usd - copy.spent_usd, status.resets_at, now_s
                    )
                )
                for copy in shown
            ]
            head = msgspec.to_builtins(msgspec.structs.replace(status, copies=[]))
            rows.append(head | {"copies": copies, "copy_count": len(status.copies)} if status.copies else copies[0])
        return {"budgets": rows, "next_cursor": first + count if len(catalogue.budgets) > first + count else None}

    async def events(self, _: Request) -> Response:
        return StreamingResponse(
            self._feed.events(), media_type="text/event-stream", headers={"x-accel-buffering": "no"}
        )

    async def ready(self, _: Request) -> Response:
        return _json({"ready": (ready := self._feed.connected and self._feed.loaded)}, 200 if ready else 503)


def application(feed: Feed, access: Access, more_routes: list[BaseRoute]) -> Starlette:
    api = _Api(feed)
    routes: list[BaseRoute] = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Mount("/static", StaticFiles(directory=_STATIC)),
        Route("/healthz", lambda _: _json({"alive": True})),
        Route("/readyz", api.ready),
        Route("/api/session", api.session),
        Route("/api/runs", api.runs),
        Route("/api/runs/{run_id}", api.run),
        Route("/api/runs/{run_id}/abort", api.abort, methods=["POST"]),
        Route("/api/spend", api.spend),
        Route("/api/budgets", api.budgets),
        Route("/api/events", api.events),
        *more_routes,
    ]
    statuses = {SettingsError: 400, UnknownRun: 404, BusError: 503}
    handlers: Any = {
        kind: lambda _, error, s=status: _json({"error": str(error)}, s) for kind, status in statuses.items()
    }
    handlers[HTTPException] = lambda _, error: _json({"error": error.detail}, error.status_code)
    return Starlette(routes=routes, middleware=[Middleware(Guard, access)], exception_handlers=handlers)


def _query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(f"the query is wrong: {error}") from error


def _json(data: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(data), status, media_type="application/json")
