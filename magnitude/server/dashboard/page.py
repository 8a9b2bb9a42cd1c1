"""Serves the page's files, under a policy that lets it load nothing else and write no markup."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from magnitude.server.http.errors import HTTPError

FOLDER = Path(__file__).with_name("files")
# Not from `mimetypes`: on Windows the registry can call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Page:
    def __init__(self) -> None:
        self._files = {path.name: path for path in FOLDER.iterdir() if path.suffix in _TYPES}

    async def respond(self, request: Request) -> Response:
        path = self._files.get(request.path_params.get("name", "index.html"))
        if path is None:
            raise HTTPError(404, "not found")
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])
