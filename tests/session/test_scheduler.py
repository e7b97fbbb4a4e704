"""The routines of a session: their timers, cancellation and cleanup."""

import types

import anyio
import pytest

from session_router._session.scheduler import Scheduler

pytestmark = pytest.mark.anyio


@pytest.fixture
async def scheduler():
    async with anyio.create_task_group() as tasks:
        runtime = types.SimpleNamespace(is_closed=False, spawn_scoped_task=lambda step, _: tasks.start_soon(step))
        scheduler = Scheduler(runtime)
        tasks.start_soon(scheduler.run_timers)
        yield scheduler
        tasks.cancel_scope.cancel()


async def record_steps(log, name, interval, step_seconds=0):
    start_time = anyio.current_time()
    try:
        while True:
            yield anyio.current_time() + interval
            await anyio.sleep(step_seconds)
            log.append((name, round(anyio.current_time() - start_time)))
    finally:
        log.append((name, "closed"))


async def test_routines_resume_in_the_order_of_their_wake_times(scheduler):
    log = []
    scheduler.start_routine(record_steps(log, "slow", 7))
    scheduler.start_routine(record_steps(log, "fast", 3))
    await anyio.sleep(10)
    assert log == [("fast", 3), ("fast", 6), ("slow", 7), ("fast", 9)]


@pytest.mark.parametrize("cancel_delay", [0, 1, 4], ids=["before the first step", "sleeping", "during a step"])
async def test_cancelled_routine_is_closed_without_another_step(scheduler, cancel_delay):
    log = []
    routine = record_steps(log, "routine", 3, step_seconds=2)
    scheduler.start_routine(routine)
    if cancel_delay:
        await anyio.sleep(cancel_delay)
    scheduler.cancel_routine(routine)
    await anyio.sleep(20)
    assert log == [("routine", "closed")]


async def test_wake_replaces_the_timer_and_does_not_reenter_a_step(scheduler):
    log = []
    routine = record_steps(log, "routine", 10, step_seconds=2)
    scheduler.start_routine(routine)
    for _ in range(2):
        await anyio.sleep(1)
        scheduler.wake_routine(routine)
    await anyio.sleep(14)
    assert log == [("routine", 3), ("routine", 15)]
