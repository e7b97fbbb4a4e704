"""The operations that a burst of calls costs, from its events to the POST of its answers."""

import asyncio
from collections import Counter
from functools import partial

import anyio
import pytest

from session_router import Allow, Client
from session_router._session.responder.answer_sender import AnswerSender
from session_router._store.databases import SQLite

from ..clocks import wait_until
from ..session.support import build_builtin_call, build_custom_call
from .support import lock_database, on_sqlite

pytestmark = [pytest.mark.anyio, on_sqlite]

CALL_COUNT = 25


@pytest.fixture
def counts(monkeypatch):
    """Statements by their first word, and asyncio's timers and task group tasks."""
    counter = Counter()

    def count_calls(owner, name, get_key):
        original = getattr(owner, name)

        def call_and_count(self, *args, **options):
            counter[get_key(*args)] += 1
            return original(self, *args, **options)

        monkeypatch.setattr(owner, name, call_and_count)

    count_calls(SQLite, "execute", lambda sql, *_: sql.split()[0])
    count_calls(asyncio.BaseEventLoop, "call_at", lambda *_: "timer")
    count_calls(asyncio.BaseEventLoop, "create_task", lambda *_: "task")
    return counter


async def answer_burst(harness, counts, event):
    """Emit `event` on each of `CALL_COUNT` threads. Return the `counts` for the burst, and the number of POSTs."""
    router = harness.create_router()

    @router.approver(tool="bash")
    async def allow_call(call, ctx):
        return Allow()

    sim_session = harness.sim_session
    threads = [sim_session.add_thread(f"child {index}") for index in range(CALL_COUNT)]
    async with harness.attach(router):
        await anyio.wait_all_tasks_blocked()
        counts.clear()
        for thread in threads:
            sim_session.emit(sim_session.emit(event, to=thread) | {"session_thread_id": thread.id})
        await harness.sim.until(lambda: len(sim_session.received) == CALL_COUNT, timeout=30)
        return counts.copy(), sum(request.method == "POST" for request in harness.sim.requests)


async def test_asks_share_one_insert_and_one_post(harness, counts):
    counted, post_count = await answer_burst(harness, counts, build_builtin_call())
    assert (counted["INSERT"], counted["COMMIT"], post_count) == (1, 1, 1)
    assert counted["task"] + counted["timer"] < CALL_COUNT


async def test_tool_calls_share_two_inserts_and_one_post(harness, counts):
    counted, post_count = await answer_burst(harness, counts, build_custom_call("charge", input={"order": "A"}))
    assert (counted["INSERT"], counted["COMMIT"], post_count) == (2, 2, 1)
    assert counted["task"] < CALL_COUNT


async def test_call_that_closes_while_its_allow_is_saved_costs_no_post(harness, location):
    router = harness.create_router()
    calls = []
    reports = []

    @router.approver
    async def allow_call(call, ctx):
        calls.append(call)
        return Allow()

    @router.on_answer
    async def record_report(report, ctx):
        reports.append(report)

    async with harness.attach(router) as session:
        with lock_database(location):
            harness.sim_session.emit(build_builtin_call())
            await wait_until(lambda: calls)
            harness.interrupt_call(calls[0])
            await wait_until(lambda: not session.open_calls)
        await wait_until(lambda: reports)
    assert [report.delivered for report in reports] == [None, False]
    assert not [request for request in harness.sim.requests if request.method == "POST"]


async def test_late_echo_ends_the_job_without_a_cancellation(harness, monkeypatch):
    router = harness.create_router()
    waiting_jobs = []
    wait_for_echo = AnswerSender._wait_for_echo
    send_events = Client.send_events
    delayed_sends = []

    @router.approver
    async def allow_call(call, ctx):
        return Allow()

    async def delay_send(*args, **options):
        delayed_sends.append(partial(send_events, *args, **options))
        return []

    def record_job(sender, job, *args, **options):
        waiting_jobs.append(job)
        return wait_for_echo(sender, job, *args, **options)

    monkeypatch.setattr(Client, "send_events", delay_send)
    monkeypatch.setattr(AnswerSender, "_wait_for_echo", record_job)
    async with harness.attach(router):
        harness.sim_session.emit(build_builtin_call())
        await wait_until(lambda: waiting_jobs, timeout=5)
        await delayed_sends[0]()
        await wait_until(lambda: waiting_jobs[0].has_task_exited, timeout=5)
        assert not waiting_jobs[0].cancel_scope.cancel_called
    assert len(delayed_sends) == 1
