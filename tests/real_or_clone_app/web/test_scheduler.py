import pytest

from real_or_clone_app.web.scheduler import RequestCancelledError, ScheduledTask, Scheduler


def test_prefetch_thread_that_outlives_its_request_leaks_no_slot():
    scheduler = Scheduler(max_concurrency=1)
    task = ScheduledTask(scheduler)
    with task.acquire_slot():
        assert task.is_only_task
    task.yield_slot(1)
    task.cancel()
    with pytest.raises(RequestCancelledError):
        task.yield_slot(1)
    assert (scheduler.running, scheduler.pending) == (set(), set())
