"""Least-attained-service scheduling of checks, so that a long recording never blocks a short one."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Tasks whose decoded audio is within the same quantum run in order of arrival. So voice notes never preempt each
# other, and hold no decoded audio while they wait.
QUANTUM_S = 30


class RequestCancelledError(Exception):
    """The client disconnected, or its request ended."""


class Scheduler:
    """Lets at most `max_concurrency` tasks run, those with the least decoded audio first."""

    def __init__(self, max_concurrency: int) -> None:
        self.max_concurrency = max_concurrency
        self.lock = threading.Lock()
        self.sequence_numbers = itertools.count()
        self.running: set[ScheduledTask] = set()
        self.pending: set[ScheduledTask] = set()

    def dispatch(self) -> None:
        """Fill the free slots. The caller holds `lock`."""
        while self.pending and len(self.running) < self.max_concurrency:
            task = min(self.pending, key=lambda task: task.priority)
            self.pending.remove(task)
            self.running.add(task)
            task.wakeup.notify_all()


class ScheduledTask:
    """One request's entry in a scheduler. Its methods are thread-safe."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.decoded_s = 0.0
        self.wakeup = threading.Condition(scheduler.lock)
        self._scheduler = scheduler
        self._sequence_number = next(scheduler.sequence_numbers)
        self._is_cancelled = False

    @property
    def priority(self) -> tuple[float, int]:
        return self.decoded_s // QUANTUM_S, self._sequence_number

    @property
    def is_waiting(self) -> bool:
        return self in self._scheduler.pending

    @property
    def is_only_task(self) -> bool:
        return self._scheduler.running == {self} and not self._scheduler.pending

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Block until the task may run, and release its slot on exit. Raises RequestCancelledError."""
        try:
            self.yield_slot()
            yield
        finally:
            self._release_slot()

    def yield_slot(self, decoded_s: float = 0.0) -> None:
        """Add `decoded_s` to the total, and block while other tasks have priority. Raises RequestCancelledError."""
        scheduler = self._scheduler
        with scheduler.lock:
            if not self._is_cancelled:
                self.decoded_s += decoded_s
                scheduler.running.discard(self)
                scheduler.pending.add(self)
                scheduler.dispatch()
                self.wakeup.wait_for(lambda: self._is_cancelled or self in scheduler.running)
            if self._is_cancelled:
                raise RequestCancelledError

    def cancel(self) -> None:
        """Leave the scheduler for good, even if a decoding thread calls `yield_slot` later."""
        with self._scheduler.lock:
            self._is_cancelled = True
            self.wakeup.notify_all()
        self._release_slot()

    def _release_slot(self) -> None:
        with self._scheduler.lock:
            self._scheduler.running.discard(self)
            self._scheduler.pending.discard(self)
            self._scheduler.dispatch()
