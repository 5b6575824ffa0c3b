"""Download a URL within limits on size, speed and duration."""

import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import closing
from typing import IO

from audio_airealnet.limits import AudioError, require_size

MAX_DOWNLOAD_BYTES = 512 * 2**20
MAX_DOWNLOAD_S = 600.0
MAX_STALL_S = 10.0
MAX_REDIRECTS = 10
# The minimum average rate after START_UP_S. It rejects endless radio streams, which are slower.
MIN_BYTES_PER_S = 50_000
START_UP_S = 15.0


def download(url: str, file: IO[bytes]) -> None:
    """Write the content of `url` to `file`.

    Raises:
        AudioError: The download failed or exceeded a limit. The caller must then close `file`, which ends the thread.
    """
    future: Future[None] = Future()
    received_bytes = 0

    def copy_response() -> None:
        nonlocal received_bytes
        try:
            with closing(_iter_response_chunks(url)) as chunks:
                for chunk in chunks:
                    received_bytes += len(chunk)
                    require_size(received_bytes, MAX_DOWNLOAD_BYTES)
                    file.write(chunk)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    # The client's timeout restarts with every byte, of the headers too, so the deadlines are enforced outside it.
    threading.Thread(target=copy_response, daemon=True).start()
    started_s = time.monotonic()
    while not wait([future], timeout=0.1).done:
        elapsed_s = time.monotonic() - started_s
        if elapsed_s > MAX_DOWNLOAD_S:
            raise AudioError(f"the download takes too long: the limit is {MAX_DOWNLOAD_S:g} s")
        if elapsed_s > START_UP_S + received_bytes / MIN_BYTES_PER_S:
            raise AudioError(f"the download is endless or too slow: it must average {MIN_BYTES_PER_S / 1000:g} kB/s")
    future.result()


def _iter_response_chunks(url: str) -> Generator[bytes]:
    import httpx2

    # A compressed response can expand to any size, and the client's redirect handling reads unbounded bodies.
    headers = {"Accept-Encoding": "identity", "User-Agent": "real-or-clone"}
    try:
        with httpx2.Client(timeout=MAX_STALL_S, headers=headers) as client:
            request = client.build_request("GET", url)
            for _ in range(MAX_REDIRECTS + 1):
                if request.url.scheme not in ("http", "https"):
                    raise AudioError("the URL redirects to an address that is not http or https")
                with closing(client.send(request, stream=True)) as response:
                    if response.next_request:
                        request = response.next_request
                        continue
                    if not response.is_success:
                        raise AudioError(f"the server answered with HTTP status {response.status_code}")
                    require_size(int(response.headers.get("Content-Length", 0)), MAX_DOWNLOAD_BYTES)
                    yield from response.iter_raw()
                    return
    except httpx2.TimeoutException as error:
        raise AudioError(f"the download stalled: no data arrived for {MAX_STALL_S:g} s") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise AudioError(f"the download failed: {error}") from error
    raise AudioError(f"the URL redirects more than {MAX_REDIRECTS} times")
