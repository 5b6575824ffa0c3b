"""The web page and the HTTP API, as one FastAPI application."""

import os
import secrets
import socket
from typing import Annotated

import uvicorn
from fastapi import FastAPI, params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from real_or_clone.models import Detector
from real_or_clone_app.web.api import add_api_routes
from real_or_clone_app.web.monitoring import MetricsMiddleware
from real_or_clone_app.web.page import add_page_routes
from real_or_clone_app.web.uploads import UploadManager

API_KEY_VARIABLE = "REAL_OR_CLONE_API_KEY"
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    # Otherwise a browser would mix cached scripts with those of an upgraded server.
    "Cache-Control": "no-cache",
}


def build_app(detector: Detector) -> FastAPI:
    """Build the page and its API, for any ASGI server.

    If the environment variable `REAL_OR_CLONE_API_KEY` is set, every route that takes audio, and `/metrics`, requires
    its value as a bearer token.

    Args:
        detector: The output of `load_detector`.

    Returns:
        The application.

    Raises:
        ValueError: If the variable is set, but is empty or is not printable ASCII.
    """
    authentication = _build_authentication(os.environ.get(API_KEY_VARIABLE))
    uploads = UploadManager(detector)
    # FastAPI's documentation pages load their scripts from other servers.
    app = FastAPI(title="Real or Clone", version="1", docs_url=None, redoc_url=None)
    app.add_middleware(_HeaderMiddleware)
    app.add_middleware(MetricsMiddleware, metrics=uploads.metrics)
    add_api_routes(app, uploads, authentication)
    add_page_routes(app, uploads, authentication)
    return app


def serve_page(detector: Detector, host: str = "127.0.0.1", port: int = 7860, *, access_log: bool = False) -> None:
    """Serve the application of `build_app` until interrupted.

    Args:
        detector: The output of `load_detector`.
        host: The address to listen on.
        port: The port to listen on. With 0, the operating system chooses one.
        access_log: Whether to log each request's client address, URL and status. File names are never in the URL.

    Raises:
        OSError: If the address is in use.
        ValueError: If the API key is invalid.
    """
    log_level = "info" if access_log else "warning"
    config = uvicorn.Config(build_app(detector), log_level=log_level, timeout_graceful_shutdown=5)
    family, url_host = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        # Accepted connections inherit this. Without it, each response's body waits 40 ms for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"Real or Clone is at http://{url_host}:{listener.getsockname()[1]} (Ctrl+C stops it)", flush=True)
        uvicorn.Server(config).run([listener])


def _build_authentication(api_key: str | None) -> list[params.Depends]:
    if api_key is None:
        return []
    expected_token = api_key.strip()
    # An empty value is usually a secret that failed to load, which must not leave the server open.
    if not (expected_token and expected_token.isascii() and expected_token.isprintable()):
        raise ValueError(f"{API_KEY_VARIABLE} must be non-empty printable ASCII; unset it to serve without a key")
    read_bearer_token = params.Depends(HTTPBearer(auto_error=False))

    async def require_api_key(token: Annotated[HTTPAuthorizationCredentials | None, read_bearer_token]) -> None:
        if not (token and secrets.compare_digest(token.credentials.encode(), expected_token.encode())):
            message = "the API key is missing or wrong: send the header 'Authorization: Bearer KEY'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return [params.Depends(require_api_key)]


class _HeaderMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)
