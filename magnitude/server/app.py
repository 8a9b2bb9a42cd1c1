"""The routes, behind the guard, with every failure turned into an error response."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from magnitude.errors import MagnitudeError
from magnitude.report import log
from magnitude.server import openai
from magnitude.server.access_log import record_of
from magnitude.server.body import Incoming
from magnitude.server.failures import HTTPError
from magnitude.server.guard import Guard
from magnitude.server.state import ServerState


class App:
    def __init__(self, state: ServerState, guard: Guard) -> None:
        self._state = state
        self._guard = guard
        routes = [Route("/health", self._health), *openai.routes(state)]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With an app in the scope, the router raises its 404 and 405 instead of sending text.
        scope["app"] = self
        record = record_of(scope)
        incoming, asked = Incoming(receive), Headers(scope=scope)
        headers = {}
        try:
            self._guard.check(scope["path"], asked)
            await self._router(scope, incoming, send)
            return
        except MagnitudeError as error:
            record.error = error
        except HTTPException as error:
            record.error = HTTPError(error.status_code, error.detail.lower())
            headers = dict(error.headers or {})
        except ClientDisconnect:
            record.error = HTTPError(499, "the client disconnected")
        except Exception:
            log.exception("a request failed because of a bug in Magnitude")
            record.error = HTTPError(500, "internal error: see the server's log")
        if record.status is None:
            if asked.get("connection", "").lower() == "close":
                # Closing on a client that is still writing gives it a reset instead of the error.
                await incoming.discard()
            response = openai.error_response(record.error)
            response.headers.update(headers)
            await response(scope, receive, send)

    async def _health(self, request: Request) -> Response:
        health = self._state.health
        return JSONResponse({"status": health}, 200 if health == "ok" else 503)
