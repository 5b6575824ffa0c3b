"""Measure the throughput, latency and memory of `real-or-clone serve` with concurrent clients on loopback.

Each client posts the same recording to /api/check, one request after another on one connection. The clients share the
machine's cores with the server. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import http.client
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from real_or_clone import EXAMPLE_PATH

TIMEOUT_S = 120
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=load-benchmark"}
FORM_START = b'--load-benchmark\r\nContent-Disposition: form-data; name="file"; filename="note"\r\n\r\n'
FORM_END = b"\r\n--load-benchmark--\r\n"


def measure_latencies(port: int, body: bytes, deadline: float) -> list[float]:
    """Post `body` at least once, and again until `deadline`. Return each request's duration in seconds."""
    latencies_s: list[float] = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        while not latencies_s or time.perf_counter() < deadline:
            start_time = time.perf_counter()
            connection.request("POST", "/api/check", body, FORM_HEADERS)
            response = connection.getresponse()
            content = response.read()
            if response.status != 200:
                raise RuntimeError(f"the server responded with {response.status}: {content.decode()}")
            latencies_s.append(time.perf_counter() - start_time)
    return latencies_s


def read_peak_memory_mb(pid: int) -> float:
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak_kib) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default=Path(EXAMPLE_PATH), help="The recording to post.")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 64], help="The numbers of clients.")
    parser.add_argument("--seconds", type=float, default=15, help="How long each number of clients sends requests.")
    parser.add_argument("--command", default=Path(sys.executable).with_name("real-or-clone"), help="The program.")
    arguments = parser.parse_args()
    body = FORM_START + arguments.file.read_bytes() + FORM_END

    with subprocess.Popen([arguments.command, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            [port] = map(int, re.findall(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline()))
            measure_latencies(port, body, deadline=0)  # Warm-up.
            print("| clients | requests a second | median latency | 95th percentile | peak memory |")
            print("|--:|--:|--:|--:|--:|")
            # In ascending order, since the peak memory never falls.
            for client_count in sorted(arguments.clients):
                start_time = time.perf_counter()
                deadline = start_time + arguments.seconds
                with ThreadPoolExecutor(client_count) as pool:
                    futures = [pool.submit(measure_latencies, port, body, deadline) for _ in range(client_count)]
                    latencies_s = np.concatenate([future.result() for future in futures])
                throughput = len(latencies_s) / (time.perf_counter() - start_time)
                median_ms, p95_ms = 1000 * np.percentile(latencies_s, [50, 95])
                print(
                    f"| {client_count} | {throughput:.1f} | {median_ms:,.0f} ms | {p95_ms:,.0f} ms "
                    f"| {read_peak_memory_mb(server.pid):,.0f} MB |",
                    flush=True,
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
