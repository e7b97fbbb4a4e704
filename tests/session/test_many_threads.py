"""The work for each thread does not grow with the number of threads."""

import sys

import anyio
import pytest

from .support import allow_all_calls, build_builtin_call, cross_post

pytestmark = pytest.mark.anyio


async def count_calls(operation):
    """Count the function calls in `session_router._session` while `operation` runs."""
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += event == "call" and frame.f_globals.get("__name__", "").startswith("session_router._session")

    sys.setprofile(count_call)
    try:
        await operation()
    finally:
        sys.setprofile(None)
    return call_count


async def test_waiting_for_every_thread_costs_linear_work(sim, client, router):
    async def measure_waits(thread_count):
        sim_session = sim.session()
        threads = [sim_session.add_thread("worker") for _ in range(thread_count)]

        async def wait_for_all_threads():
            async with anyio.create_task_group() as task_group:
                for thread in threads:
                    task_group.start_soon(session.wait_for_thread, thread.id, "terminated")
                await anyio.sleep(0.1)
                for thread in threads:
                    sim_session.emit({"type": "session.thread_status_terminated", "session_thread_id": thread.id})

        async with router.attach(client, sim_session.id) as session:
            return await count_calls(wait_for_all_threads)

    assert await measure_waits(200) <= 11 * await measure_waits(20)


@pytest.mark.slow
async def test_late_echoes_of_a_large_burst_cause_no_listings_or_resends(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    sim_session.auto_echo = False
    threads = [sim_session.add_thread("worker") for _ in range(2000)]
    async with router.attach(client, sim_session.id, grace=0):
        await anyio.sleep(20)
        request_count = len(sim.requests)
        for thread in threads:
            cross_post(sim_session, thread, build_builtin_call())
        await anyio.sleep(3.5)
        assert len(sim_session.received) == len(threads)
        assert not [request for request in sim.requests[request_count:] if "/threads/" in request.path]
