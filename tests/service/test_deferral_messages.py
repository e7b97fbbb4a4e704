"""`on_message` decides what a user's message does while a call is deferred, in a service and in a plain attach."""

import contextlib
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

from session_router import Blocked, Call, CallCancelledError, Defer, DeferredCalls, Done, Store

from ..clocks import virtual_time, wait_until  # noqa: F401
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import Cluster, collect_outcomes, list_received_messages, send_external_message
from .test_deferred_calls import list_results

pytestmark = pytest.mark.anyio


@pytest.fixture
def call_ids(router):
    """Register the tool `work`, which defers its call with the `on_message` in its input."""
    call_ids = []

    @router.tool
    async def work(on_message: str, call: Call, delay: float = 0) -> Defer:
        call_ids.append(call.id)
        await anyio.sleep(delay)
        return Defer(timeout=3600, on_message=on_message)

    return call_ids


def build_script(*modes, delay=0):
    """On "Go", make one call for each of `modes` and say their results. Echo any other message."""

    async def script(agent):
        if agent.message != "Go":
            return await agent.say(f"Echo {agent.message}")
        results = await agent.gather(*(agent.call("work", {"on_message": mode, "delay": delay}) for mode in modes))
        return await agent.say("+".join(result.text for result in results))

    return script


@pytest.fixture(params=["attach", "service"])
def open_chat(request, sim, router, cluster):
    """Yield the same methods for a new session in a plain attach and in a service."""

    @contextlib.asynccontextmanager
    async def open_session(script, **options):
        sim_session = sim.session(script, **options)
        chat = SimpleNamespace(
            sim_session=sim_session, answer=partial(DeferredCalls(cluster.store).answer_call, sim_session.id)
        )
        if request.param == "service":
            service = await cluster.start()
            await service.add(sim_session.id)
            for name in "send", "run", "wait":
                setattr(chat, name, partial(getattr(service, name), sim_session.id))
            yield chat
            return
        async with sim.client() as client, router.attach(client, sim_session.id, store=cluster.store) as session:
            for name in "send", "run", "wait":
                setattr(chat, name, getattr(session, name))
            yield chat

    return open_session


@pytest.mark.slow
async def test_queued_message_follows_the_answer(open_chat, call_ids):
    async with open_chat(build_script("queue")) as chat:
        await chat.send("Go")
        await anyio.sleep(1)
        await chat.send("Next")
        with pytest.raises(TimeoutError, match=f"deferred call.*{call_ids[0]}"):
            await chat.wait(20)
        await chat.answer(call_ids[0], "Rendered")
        assert (await chat.wait(10)).text == "Echo Next"
    assert list_received_messages(chat.sim_session) == ["Go", "Next"]
    assert list_results(chat.sim_session) == [("Rendered", False)]


async def test_messages_answer_the_questions_in_order(router, open_chat, call_ids):
    outcomes = collect_outcomes(router)
    async with open_chat(build_script("answer", "answer")) as chat:
        first = await chat.run("Go", timeout=5)
        assert (first.awaits_message, [call.id for call in first.calls]) == (True, call_ids)
        second = await chat.run("Blue", timeout=5)
        assert [call.id for call in second.calls] == call_ids[1:]
        last = await chat.run("Large", timeout=5)
        assert (type(last), last.text) == (Done, "Blue+Large")
    assert list_received_messages(chat.sim_session) == ["Go"]
    assert [type(outcome) for outcome in outcomes] == [Blocked, Blocked, Done]


@pytest.mark.slow
async def test_wait_does_not_return_for_a_question(open_chat, call_ids):
    async with open_chat(build_script("answer")) as chat:
        await chat.run("Go")
        with pytest.raises(TimeoutError):
            await chat.wait(1)
        await chat.answer(call_ids[0], "Red")
        assert (await chat.wait(5)).text == "Red"


@pytest.mark.slow
async def test_message_is_sent_if_its_question_was_just_answered(open_chat, call_ids):
    async with open_chat(build_script("answer")) as chat:
        await chat.run("Go")
        await chat.answer(call_ids[0], "Red")
        assert (await chat.run("Blue", timeout=5)).text == "Echo Blue"
    assert list_results(chat.sim_session) == [("Red", False)]


@pytest.mark.slow
async def test_message_from_before_a_question_does_not_answer_it(open_chat, call_ids):
    async def ask_after_a_job(agent):
        if agent.message == "Go":
            await agent.spawn("worker", build_script("queue"), "Go")
            await agent.spawn("asker", ask_later, "Go")
        else:
            await agent.say(f"Echo {agent.message}")

    async def ask_later(agent):
        await agent.think(0.2)
        await agent.call("work", {"on_message": "queue"})
        await agent.call("work", {"on_message": "answer"})

    async with open_chat(ask_after_a_job) as chat:
        await chat.send("Go")
        await anyio.sleep(1)
        await chat.send("Yes")
        await anyio.sleep(1)
        await chat.answer(call_ids[1], "First")
        await anyio.sleep(2)
        await chat.send("No")
        await anyio.sleep(2)
        await chat.answer(call_ids[0], "Job")
        await chat.wait(40)
    assert [text for text, _ in list_results(chat.sim_session)] == ["First", "No", "Job"]
    assert list_received_messages(chat.sim_session) == ["Go", "Yes"]


@pytest.mark.slow
async def test_reply_with_a_system_message_is_sent_whole(open_chat, call_ids):
    async with open_chat(build_script("answer")) as chat:
        await chat.run("Go")
        assert (await chat.run("Blue", system="Be brief", timeout=5)).text == "Echo Blue"
    assert chat.sim_session.received[-1]["type"] == "system.message"


@pytest.mark.parametrize(("delay", "async_tools"), [(0, False), (3, False), (0, True)])
async def test_message_interrupts_the_calls(router, open_chat, call_ids, delay, async_tools):
    statuses = []

    @router.on_call_closed
    async def record_status(closed, ctx):
        statuses.append((closed.status, closed.has_started))

    async with open_chat(build_script("queue", "interrupt", delay=delay), async_tools=async_tools) as chat:
        await chat.send("Go")
        await anyio.sleep(1)
        assert (await chat.run("Cancel", timeout=10)).text == "Echo Cancel"
        for call_id in call_ids:
            with pytest.raises(CallCancelledError):
                await chat.answer(call_id, "Late")
    assert [event["type"] for event in chat.sim_session.received] == ["user.message", "user.interrupt", "user.message"]
    assert statuses == [("cancelled", True)] * 2


@pytest.mark.parametrize("mode", ["answer", "interrupt"])
@pytest.mark.slow
async def test_message_reaches_a_subagents_call(open_chat, call_ids, mode):
    async def delegate_work(agent):
        if agent.message == "Go":
            await agent.say(await agent.delegate("worker", report_result) or "No report")
        else:
            await agent.say(f"Echo {agent.message}")

    async def report_result(agent):
        return (await agent.call("work", {"on_message": mode})).text

    async with open_chat(delegate_work) as chat:
        await chat.send("Go")
        await anyio.sleep(20)
        assert isinstance(await chat.run("Blue", timeout=10), Done)
    assert list_received_messages(chat.sim_session) == (["Go"] if mode == "answer" else ["Go", "Blue"])
    assert list_results(chat.sim_session) == ([("Blue", False)] if mode == "answer" else [])
    targets = [event["session_thread_id"] for event in chat.sim_session.received if event["type"] == "user.interrupt"]
    assert len(targets) == (mode == "interrupt")


async def test_session_with_a_queued_message_is_parked(sim, cluster, call_ids):
    service = await cluster.start(sweep_every=10**6)
    sim_session = sim.session(build_script("queue"))
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await anyio.sleep(1)
    await service.send(sim_session.id, "Next")
    await anyio.sleep(15)
    assert (await service.counts())["parked"] == 1
    assert not sim.streams


@pytest.mark.parametrize(("mode", "expected_text"), [("answer", "Blue"), ("interrupt", "Echo Blue")])
@pytest.mark.slow
async def test_message_is_used_once_after_a_deploy(sim, router, location, call_ids, mode, expected_text):
    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        service = await cluster.start()
        sim_session = sim.session(build_script(mode))
        await service.add(sim_session.id)
        await service.send(sim_session.id, "Go")
        await anyio.sleep(1)
        await cluster.stop(service)
        service = await cluster.start()
        for _ in range(2):
            outcome = await service.run(sim_session.id, "Blue", timeout=10, idempotency_key="reply")
            assert outcome.text == expected_text
    assert len(list_received_messages(sim_session)) + len(list_results(sim_session)) == 2


@pytest.mark.parametrize("answer_delay", [5, pytest.param(60, id="parked")])
async def test_keyed_answer_keeps_its_outcome_if_a_turn_follows_during_a_restart(sim, cluster, call_ids, answer_delay):
    async def script(agent):
        await build_script("answer")(agent)
        await agent.think(20)

    first = await cluster.start()
    sim_session = sim.session(script)
    await first.add(sim_session.id)
    await first.send(sim_session.id, "Go")
    await anyio.sleep(answer_delay)
    await first.send(sim_session.id, "Blue", idempotency_key="delivery")
    await anyio.sleep(10)
    await cluster.stop(first)
    await anyio.sleep(30)
    await send_external_message(sim, sim_session, "Next")
    await anyio.sleep(30)
    second = await cluster.start()
    assert (await second.run(sim_session.id, "Blue", idempotency_key="delivery", timeout=60)).text == "Blue"


@pytest.mark.slow
async def test_reply_that_precedes_the_tools_return_answers_it(open_chat, call_ids):
    async with open_chat(build_script("answer", delay=0.5), async_tools=True) as chat:
        await chat.send("Go")
        await wait_until(lambda: call_ids)
        assert (await chat.run("Blue", timeout=10)).text == "Blue"


def delay_script(script):
    """Think for 3 seconds before acting on "Go", so that the server accepts another message meanwhile."""

    async def think_first(agent):
        await agent.think(3 if agent.message == "Go" else 0)
        await script(agent)

    return think_first


@pytest.mark.slow
@pytest.mark.parametrize("is_external", [False, True])
async def test_accepted_message_cancels_the_calls_that_block_it(sim, router, open_chat, call_ids, is_external):
    statuses = []

    @router.on_call_closed
    async def record_status(closed, ctx):
        statuses.append(closed.status)

    async with open_chat(delay_script(build_script("queue", "interrupt"))) as chat:
        await chat.send("Go")
        await anyio.sleep(1)
        await (send_external_message(sim, chat.sim_session, "Cancel") if is_external else chat.send("Cancel"))
        assert (await chat.wait(20)).text == "Echo Cancel"
    assert statuses == ["cancelled"] * 2
    assert "user.interrupt" not in [event["type"] for event in chat.sim_session.received]


@pytest.mark.slow
async def test_accepted_message_neither_answers_nor_cancels_a_later_question(open_chat, call_ids):
    async with open_chat(delay_script(build_script("answer"))) as chat:
        await chat.send("Go")
        await anyio.sleep(1)
        assert (await chat.run("Early", timeout=10)).awaits_message
        await anyio.sleep(10)
        assert (await chat.run("Blue", timeout=10)).text == "Echo Early"
    assert list_results(chat.sim_session) == [("Blue", False)]


async def test_earlier_message_from_another_replica_does_not_answer(sim, cluster, call_ids):
    owner = await cluster.start()
    sim_session = sim.session(delay_script(build_script("answer")))
    await owner.add(sim_session.id)
    await anyio.sleep(1)
    other_replica = await cluster.start()
    await anyio.sleep(1)
    await owner.send(sim_session.id, "Go")
    await anyio.sleep(2.99)
    await other_replica.send(sim_session.id, "Early")
    assert not call_ids
    await anyio.sleep(5)
    assert call_ids and not list_results(sim_session)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"idempotency_key": "status"}])
async def test_run_of_a_held_message_returns_a_later_question(sim, cluster, call_ids, options):
    async def ask_after_a_job(agent):
        if agent.message == "Go":
            await agent.call("work", {"on_message": "queue"})
        await build_script("answer")(agent)

    async def finish_job():
        await anyio.sleep(50)
        await service.answer_call(session_id, call_ids[0], "Job")

    service = await cluster.start()
    session_id = sim.session(ask_after_a_job).id
    await service.add(session_id)
    await service.send(session_id, "Go")
    await anyio.sleep(1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(finish_job)
        outcome = await service.run(session_id, "Status?", timeout=100, **options)
    assert [call.id for call in outcome.calls] == call_ids[1:]
    assert (await service.run(session_id, "Blue", timeout=10)).text in ("Blue", "Echo Status?")
    assert (await service.wait(session_id, 10)).text == "Echo Status?"
    if options:
        assert (await service.run(session_id, "Status?", timeout=10, **options)).calls == outcome.calls


@pytest.mark.slow
async def test_message_cancels_the_call_of_a_workflow_thread(open_chat, call_ids):
    results = []

    async def call_tool(agent):
        results.append(await agent.call("work", {"on_message": "interrupt"}))

    async def start_workflow(agent):
        if agent.message == "Go":
            await agent.workflow("export", lambda run: run.agents(call_tool, "Export"))
        await agent.say(f"Echo {agent.message}")

    async with open_chat(start_workflow) as chat:
        await chat.send("Go")
        await anyio.sleep(20)
        assert isinstance(await chat.run("Cancel", timeout=20), Done)
    assert ["cancelled" in result.text for result in results] == [True]
    assert list_received_messages(chat.sim_session) == ["Go", "Cancel"]
