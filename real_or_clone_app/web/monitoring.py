"""Prometheus metrics. No label holds a file name or anything else that a client chooses."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from airealnet.result import Result

NAMESPACE = "real_or_clone"
OUTCOMES = ("real", "clone", "uncertain", "no_speech", "error")
DURATION_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class ServerMetrics:
    """The metrics of one application, in a registry of their own."""

    def __init__(self, get_request_count: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "http_requests", "Finished HTTP requests.", ["route", "status"], NAMESPACE, registry=self.registry
        )
        self.request_duration = Histogram(
            "http_request_duration_seconds",
            "The time from a request's headers to the end of its response.",
            ["route"],
            NAMESPACE,
            registry=self.registry,
            buckets=DURATION_BUCKETS_S,
        )
        self._recordings = Counter(
            "recordings", "Checked recordings, by verdict.", ["verdict"], NAMESPACE, registry=self.registry
        )
        self._audio_seconds = Counter(
            "audio_seconds", "The duration of the checked recordings.", [], NAMESPACE, registry=self.registry
        )
        Gauge(
            "requests_in_progress",
            "Uploads that are arriving, waiting or scored.",
            [],
            NAMESPACE,
            registry=self.registry,
        ).set_function(get_request_count)
        for outcome in OUTCOMES:  # A series that starts at 0 lets `rate()` count its first event.
            self._recordings.labels(outcome)

    def record_result(self, result: Result) -> None:
        self._recordings.labels(result.verdict).inc()
        self._audio_seconds.inc(result.seconds)

    def record_error(self) -> None:
        self._recordings.labels("error").inc()


class MetricsMiddleware:
    """Counts and times requests by route template, which keeps the number of series bounded."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status = 500
        start_time = time.perf_counter()

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_duration.labels(route).observe(time.perf_counter() - start_time)
