"""The routes, behind the guard, with every failure turned into an error response."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from magnitude.errors import MagnitudeError
from magnitude.server import dashboard, throttling
from magnitude.server.generation.reply import to_json
from magnitude.server.http.body import Incoming
from magnitude.server.http.errors import HTTPError, disconnected, report_bug, status_of
from magnitude.server.http.guard import PROBE_PATHS, Guard
from magnitude.server.metrics import Metrics
from magnitude.server.monitoring.access_log import record_of
from magnitude.server.protocols import anthropic, model_list, openai, responses
from magnitude.server.state import ServerState

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class App:
    def __init__(self, state: ServerState, guard: Guard, metrics: Metrics) -> None:
        self._state = state
        self._guard = guard
        self._routes = [
            *openai.routes(state),
            *responses.routes(state),
            *anthropic.routes(state),
            *model_list.routes(state),
            *throttling.routes(state.controls.throttle),
            Route("/health", self._health),
            Route("/metrics", metrics.respond),
            *(Route(path, _probe, methods=["HEAD"]) for path in PROBE_PATHS),
            *dashboard.routes(state),
        ]
        self._router = Router(self._routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With an app in the scope, the router raises its 404 and 405 instead of sending text.
        scope["app"] = self
        record = record_of(scope)
        matching = (route.path for route in self._routes if route.matches(scope)[0] != Match.NONE)
        record.route = next(matching, record.route)
        incoming, asked = Incoming(receive), Headers(scope=scope)
        headers = {}
        try:
            self._guard.check(scope["method"], scope["path"], asked)
            await self._router(scope, incoming, send)
            return
        except MagnitudeError as error:
            record.error = error
        except HTTPException as error:
            record.error = HTTPError(error.status_code, error.detail.lower())
            headers = dict(error.headers or {})
        except ClientDisconnect:
            record.error = disconnected()
        except Exception as error:
            record.error = report_bug(error)
        if record.status is None:
            if asked.get("connection", "").lower() == "close":
                # Closing on a client that is still writing gives it a reset instead of the error.
                await incoming.discard()
            protocol = anthropic if anthropic.is_spoken(scope["path"], asked) else openai
            body, status = to_json(protocol.error_body(record.error)), status_of(record.error)
            headers |= _ERROR_HEADERS.get(status, {})
            await Response(body, status, headers, "application/json")(scope, receive, send)

    async def _health(self, request: Request) -> Response:
        health = self._state.health
        return JSONResponse({"status": health}, 200 if health == "ok" else 503)


async def _probe(request: Request) -> Response:
    return Response()
