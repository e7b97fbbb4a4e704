"""Answer delivery, stream recovery and shutdown under network and server faults."""

import asyncio
import contextlib
import itertools

import anyio
import attrs
import pytest
from structlog.testing import capture_logs

from session_router import (
    APIConnectionError,
    AuthenticationError,
    Blocked,
    NotFoundError,
    SpendLimitError,
    Terminated,
    events,
)

from .support import (
    RUNNING,
    allow_all_calls,
    build_agent_message,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    count_busiest_minute,
    cross_post,
    get_content_text,
    record_events,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


def list_request_times(sim, method, path_suffix):
    return [request.time for request in sim.requests if request.method == method and request.path.endswith(path_suffix)]


@pytest.mark.parametrize("listed_again", [True, False])
async def test_answer_accepted_with_200_but_never_echoed_is_resent(sim, client, router, listed_again):
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    sim.faults.swallow_answers()
    async with router.attach(client, sim_session.id) as session:
        sim_session.announce(sim_session.primary, "running")
        call = sim_session.emit(build_custom_call())
        await anyio.sleep(1)
        assert (len(sim.posts), len(session.open_calls)) == (1, 1)
        if listed_again:
            sim_session.emit(build_idle_event("requires_action", call))
        await sim.until(lambda: not sim_session.open_calls, timeout=3 if listed_again else 65)
    assert (len(started_call_ids), len(sim.posts)) == (1, 2)


async def test_answer_echoed_only_on_the_child_stream_is_not_resent(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, child_answers_on="child", list_lag=2)
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    allow_all_calls(router)
    async with router.attach(client, sim_session.id) as session:
        call = cross_post(sim_session, sim_session.add_thread("helper"), build_custom_call(permission="ask"))
        for _ in range(20):
            sim_session.emit(build_idle_event("requires_action", call))
            await anyio.sleep(1)
        assert not session.open_calls
    assert (len(started_call_ids), len(sim.posts)) == (1, 2)


async def test_answers_ready_during_a_post_are_batched_into_the_next(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim.quirks = attrs.evolve(sim.quirks, request_time=1)
        for _ in range(5):
            sim_session.emit(build_builtin_call())
            await anyio.sleep(0.1)
        await sim.until(lambda: not sim_session.open_calls)
    assert [len(post) for post in sim.posts] == [1, 4]
    assert not sim.refusals


async def test_post_timeout_doubles_and_each_retry_lists_the_history_first(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        await anyio.sleep(5)
        sim.faults.hang("POST *", times=3)
        sim_session.emit(build_builtin_call())
        await sim.until(lambda: not sim_session.open_calls, timeout=200)
    post_times = list_request_times(sim, "POST", "/events")
    for (earlier, later), timeout in zip(itertools.pairwise(post_times), [15, 30, 60], strict=True):
        assert timeout < later - earlier < timeout + 5
        assert later in list_request_times(sim, "GET", "/events")


async def test_answer_in_backoff_does_not_delay_other_answers(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim.faults.fail("POST *", 429, headers={"retry-after": "30"})
        first = sim_session.emit(build_builtin_call())
        await anyio.sleep(1)
        sim_session.emit(build_builtin_call())
        await sim.until(lambda: list(sim_session.open_calls) == [first["id"]], timeout=0.1)
        await sim.until(lambda: not sim_session.open_calls)
    assert sim.now == pytest.approx(30, abs=0.1)


async def test_result_rejected_as_too_early_is_retried_unchanged(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, child_result_delay=10)
    register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        cross_post(sim_session, sim_session.add_thread("helper"), build_custom_call())
        await sim.until(lambda: not sim_session.open_calls, timeout=21)
    assert [get_content_text(event) for event in sim_session.received] == ["worked"]


@pytest.mark.parametrize("echo_stream", ["primary", "child"])
async def test_400_for_an_already_answered_call_is_resolved_from_the_history(sim, client, router, echo_stream):
    sim.quirks = attrs.evolve(sim.quirks, child_answers_on=echo_stream)

    @router.approver
    async def abstain_after_delay(call, ctx):
        await anyio.sleep(2)

    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        await anyio.sleep(5)
        call = cross_post(sim_session, sim_session.add_thread("helper"), build_builtin_call())
        await anyio.sleep(1)
        sim.faults.stall_streams()
        await client.send_events(
            sim_session.id, [{"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "allow"}]
        )
        await anyio.sleep(5)
        assert not session.open_calls
    assert len(sim.refusals) == 1


async def test_permanently_rejected_answer_returns_blocked(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    sim.faults.fail("POST *", 400, times=1000)
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_idle_event("requires_action", sim_session.emit(build_builtin_call())))
        assert isinstance(await session.wait(timeout=120), Blocked)


@pytest.mark.parametrize("heartbeat", [None, "comment"])
@pytest.mark.parametrize("stall_delay", [0, 7, 16, 33, 90])
async def test_stalled_stream_is_detected_within_thirty_seconds(sim, client, router, stall_delay, heartbeat):
    sim.quirks = attrs.evolve(sim.quirks, heartbeat=heartbeat)
    allow_all_calls(router)
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    async with router.attach(client, sim_session.id):
        await anyio.sleep(stall_delay)
        sim.faults.stall_streams()
        sim_session.emit(build_builtin_call())
        await sim.until(
            lambda: len(list_request_times(sim, "GET", "/stream")) == 2 and not sim_session.open_calls, timeout=30
        )


async def test_idle_stream_stays_open_and_a_finished_session_is_rarely_polled(sim, client, router):
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    async with router.attach(client, sim_session.id):
        await anyio.sleep(205)
        sim_session.emit(build_idle_event())
        request_count = len(sim.requests)
        await anyio.sleep(290)
    assert (len(list_request_times(sim, "GET", "/stream")), len(sim.requests)) == (1, request_count)


@pytest.mark.parametrize("listing_delay", [2, 10, 100])
async def test_late_listed_call_is_answered(sim, client, router, listing_delay):
    allow_all_calls(router)
    observed = record_events(router, events.ToolUse)
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    async with router.attach(client, sim_session.id):
        await anyio.sleep(100)
        sim.faults.cut_streams()
        call = sim_session.emit(build_builtin_call(), listed_after=listing_delay)
        for number in range(30):
            sim_session.emit(build_agent_message(str(number)))
        sim_session.emit(build_idle_event("requires_action", call))
        await sim.until(lambda: not sim_session.open_calls, timeout=listing_delay + 25)
    assert len(observed) == 1


@pytest.mark.parametrize("dead_streams", ["silent", "closed", "refused"])
@pytest.mark.parametrize(("method", "reason"), [("archive", "archived"), ("delete", "deleted")])
async def test_archive_or_delete_without_an_event_returns_terminated(sim, client, router, method, reason, dead_streams):
    sim.quirks = attrs.evolve(sim.quirks, dead_streams=dead_streams, heartbeat="ping")
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        await anyio.sleep(50)
        getattr(sim_session, method)(silently=True)
        outcome = await session.wait(timeout=30)
    assert (type(outcome), outcome.reason) == (Terminated, reason)
    if method == "archive":
        async with router.attach(client, sim_session.id) as session:
            assert (await session.wait(timeout=1)).reason == reason


async def test_attach_raises_for_an_unknown_session_or_a_refused_connection(sim, client, router):
    with pytest.raises(NotFoundError):
        async with router.attach(client, "sesn_none"):
            pytest.fail("attached")
    sim.faults.refuse_connection(times=1000)
    with pytest.raises(APIConnectionError):
        async with router.attach(client, sim.session().id):
            pytest.fail("attached")


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [(401, None, AuthenticationError), (429, "enforced_spend_limit_reached", SpendLimitError)],
)
async def test_permanent_error_is_raised_from_wait_or_from_the_attach_block(sim, client, router, status, code, error):
    def inject_error():
        sim.faults.fail("*", status, code=code)
        sim.faults.cut_streams()

    async with router.attach(client, sim.session().id) as session:
        inject_error()
        with pytest.raises(error):
            await session.wait()
    with pytest.raises(error):
        async with router.attach(client, sim.session().id):
            inject_error()
            await anyio.sleep_forever()


async def test_long_open_call_is_logged_with_the_reason(sim, client, router):
    register_work_tool(router, seconds=250)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        with capture_logs() as logs:
            sim_session.emit(build_custom_call())
            sim_session.emit(build_custom_call(permission=None))
            await anyio.sleep(100)
    assert [line["waiting_for"] for line in logs if "still open" in line["event"]] == [
        "its tool",
        "an idle that lists it",
    ]


@pytest.mark.slow
async def test_thousand_sessions_reconnect_within_the_rate_limit_without_delaying_answers(sim, client, router):
    allow_all_calls(router)
    sim_sessions = [sim.session() for _ in range(1000)]
    attached = []

    async def route_session(sim_session):
        sim_session.emit(RUNNING)
        async with router.attach(client, sim_session.id):
            attached.append(sim_session)
            await anyio.sleep_forever()

    sim.quirks = attrs.evolve(sim.quirks, max_stream_age=None)
    with capture_logs() as logs:
        async with anyio.create_task_group() as task_group:
            for sim_session in sim_sessions:
                task_group.start_soon(route_session, sim_session)
            await anyio.sleep(300)
            assert len(attached) == 1000
            for sim_session in sim_sessions[1:]:
                sim.faults.cut_streams(of=sim_session.id)
                sim_session.emit(build_builtin_call())
            await anyio.sleep(5)
            sim_sessions[0].emit(build_builtin_call())
            await sim.until(lambda: not sim_sessions[0].open_calls, timeout=0.1)
            await anyio.sleep(200)
            assert not any(sim_session.open_calls for sim_session in sim_sessions)
            await anyio.sleep(200)
            task_group.cancel_scope.cancel()
    assert 1000 <= count_busiest_minute(list_request_times(sim, "GET", "")) <= 1200
    assert any("probes are delayed" in line["event"] for line in logs)


@pytest.mark.parametrize("exit_mode", ["return", "raise", "cancel"])
async def test_detach_delivers_the_running_tool_result_and_starts_no_other_tool(sim, client, router, exit_mode):
    started_call_ids = register_work_tool(router, seconds=5)
    sim_session = sim.session()
    with anyio.CancelScope() as scope, pytest.raises(KeyError) if exit_mode == "raise" else contextlib.nullcontext():
        async with router.attach(client, sim_session.id):
            first = sim_session.emit(build_custom_call())
            sim_session.emit(build_custom_call())
            await anyio.sleep(1)
            sim.faults.fail("POST *", 503)
            if exit_mode == "raise":
                raise KeyError
            if exit_mode == "cancel":
                scope.cancel()
                await anyio.sleep_forever()
    assert started_call_ids == [first["id"]]
    assert [get_content_text(event) for event in sim_session.received] == ["worked"]
    assert not sim.streams


async def test_native_asyncio_cancellation_allows_the_grace_period(sim, client, router, anyio_backend_name):
    if anyio_backend_name != "asyncio":
        pytest.skip("asyncio only")
    register_work_tool(router, seconds=5)
    sim_session = sim.session()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), router.attach(client, sim_session.id):
            sim_session.emit(build_custom_call())
            await anyio.sleep_forever()
    assert len(sim_session.received) == 1


async def test_grace_period_is_bounded(sim, client, router):
    register_work_tool(router, seconds=100)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, grace=3):
        sim_session.emit(build_custom_call())
        await anyio.sleep(1)
    assert sim.now == pytest.approx(4, abs=0.1)
    assert not sim.posts


async def test_late_listed_child_call_is_found_while_the_stream_is_busy(sim, client, router):
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        child = sim_session.add_thread("helper")
        call = sim_session.emit(build_custom_call(), to=child)
        sim_session.emit(call | {"session_thread_id": child.id}, streamed=False, listed_after=40)
        sim_session.announce(child, "idle", stop_reason={"type": "requires_action", "event_ids": [call["id"]]})
        for _ in range(65):
            sim_session.emit(build_agent_message("busy"))
            await anyio.sleep(1)
    assert started_call_ids == [call["id"]]


async def test_answer_retry_does_not_wait_for_rate_limited_reads(sim, client, router):
    register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim.faults.fail("GET *", 429, headers={"retry-after": "100"})
        sim.faults.fail("POST *", 503)
        sim_session.emit(build_custom_call())
        await sim.until(lambda: not sim_session.open_calls, timeout=5)


async def test_allow_that_is_never_echoed_starts_no_tool_and_returns_blocked(sim, client, router):
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    allow_all_calls(router)
    sim.faults.swallow_answers(times=1000)
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_idle_event("requires_action", sim_session.emit(build_custom_call(permission="ask"))))
        assert isinstance(await session.wait(timeout=120), Blocked)
    assert not started_call_ids


async def test_timeout_is_raised_when_its_interrupt_cannot_be_sent(sim, client, router):
    async with router.attach(client, sim.session().id) as session:
        sim.faults.fail("POST *", 503, times=1000)
        with pytest.raises(TimeoutError, match="could not be interrupted"):
            await session.wait(timeout=2, on_timeout="interrupt")
        assert sim.now < 23


async def test_stream_requests_for_a_missing_thread_are_bounded(sim, client, router):
    register_work_tool(router)
    sim_session = sim.session()
    sim.faults.fail("GET */threads/*/stream", 404, times=1000)
    async with router.attach(client, sim_session.id, follow=True):
        sim_session.emit(build_custom_call(session_thread_id="sthr_grader"))
        await anyio.sleep(500)
    assert len(list_request_times(sim, "GET", "sthr_grader/stream")) == 5


async def test_interrupt_retry_does_not_wait_for_blocked_reads(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim.faults.hang("GET *", times=1000)
        sim.faults.drop("POST *")
        with anyio.fail_after(15):
            await session.interrupt()
    assert len(sim_session.received) == 1


async def test_dropped_message_is_not_confused_with_an_equal_queued_message(sim, client, router):
    async def think_slowly(agent):
        await agent.think(3)

    sim_session = sim.session(think_slowly)
    for text in ("one", "yes"):
        await client.send_events(
            sim_session.id, [{"type": "user.message", "content": [{"type": "text", "text": text}]}]
        )
        await anyio.sleep(0.5)
    async with router.attach(client, sim_session.id) as session:
        sim.faults.drop("POST */events")
        await session.run("yes")
    assert [event["content"][0]["text"] for event in sim_session.received] == ["one", "yes", "yes"]
