"""Runs the web application on a loopback port, in this process."""

import socket
import threading
import time
from contextlib import contextmanager

import uvicorn

from real_or_clone_app.web import build_app
from tests.support.fake_detector import TIMEOUT_S


@contextmanager
def run_server(detector):
    """Yield the base URL. On exit, assert that no request raised an exception."""
    app = build_app(detector)
    exceptions = []

    async def record_exceptions(scope, receive, send):
        try:
            await app(scope, receive, send)
        except Exception as exception:
            exceptions.append(exception)
            raise

    server = uvicorn.Server(
        uvicorn.Config(record_exceptions, log_config=None, lifespan="off", timeout_graceful_shutdown=5)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
    assert exceptions == []


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_S} s"
        time.sleep(0.02)


def upload_file(client, content, name="note.wav", route="/api/check", references=None, **options):
    """Post one recording. `references` maps names to contents, and `options` go in the URL."""
    files = [("file", (name, content)), *(("reference", reference) for reference in (references or {}).items())]
    return client.post(route, files=files, params=options)
