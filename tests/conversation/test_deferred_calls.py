"""A conversation's turn ends unfinished while its calls are deferred, and any process resumes it."""

from functools import partial

import anyio
import pytest

from session_router import Blocked, Call, CallCancelledError, Defer, DeferredCalls, Done, Store
from session_router.testing import Says

from ..service.support import collect_outcomes
from ..service.test_suspension import virtual_store_clock  # noqa: F401
from ..session.support import register_work_tool
from .support import get_tool_results

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(anyio_backend):
    async with Store(":memory:") as store:
        yield store


@pytest.fixture
def reopen_conversation(create_conversation, store):
    return partial(create_conversation, id="chat", store=store)


@pytest.fixture
def closed_statuses(router):
    statuses = []

    @router.on_call_closed(tool="export")
    async def record_status(closed, ctx):
        statuses.append(closed.status)

    return statuses


@pytest.fixture
def start_export(sim, router, reopen_conversation):
    """Start a turn whose first call is deferred, and return that call's id."""
    work_runs = register_work_tool(router)
    export_runs = []

    @router.tool
    async def export(on_message: str, call: Call) -> Defer:
        export_runs.append(call.id)
        return Defer(timeout=60, on_message=on_message)

    async def start_turn(on_message):
        first_reply = Says("Starting", Says.call("export", {"on_message": on_message}), Says.call("work"))
        sim.messages.model = lambda prompt: first_reply if len(prompt.messages) == 1 else Says("Finished")
        reply = await reopen_conversation().send("Go")
        assert (reply.text, reply.stop_reason) == ("Starting", "tool_use")
        assert [call.id for call in reply.deferred_calls] == export_runs
        assert len(work_runs) == 1
        return export_runs[0]

    yield start_turn
    assert len(export_runs) == len(work_runs) == 1


async def test_resume_uses_the_answer(sim, router, store, reopen_conversation, start_export, closed_statuses):
    outcomes = collect_outcomes(router)
    call_id = await start_export("queue")
    pending_reply = await reopen_conversation().resume()
    assert (pending_reply.text, pending_reply.deferred_calls[0].id) == ("Starting", call_id)
    await DeferredCalls(store).answer_call("chat", call_id, "a.csv")
    assert (await reopen_conversation().resume()).text == "Finished"
    assert get_tool_results(sim)[0] == ("a.csv", False)
    assert [type(outcome) for outcome in outcomes] == [Blocked, Blocked, Done]
    assert closed_statuses == ["completed"]


async def test_message_answers_the_call(sim, reopen_conversation, start_export):
    await start_export("answer")
    conversation = reopen_conversation()
    assert (await conversation.send("Blue")).text == "Finished"
    assert get_tool_results(sim)[0] == ("Blue", False)
    assert len(conversation.messages) == 4


@pytest.mark.parametrize("method", ["send", "cancel_calls"])
async def test_cancellation_is_reported(store, reopen_conversation, start_export, closed_statuses, method):
    call_id = await start_export("interrupt")
    conversation = reopen_conversation()
    await (conversation.send("Cancel") if method == "send" else conversation.cancel_calls())
    assert closed_statuses == ["cancelled"]
    with pytest.raises(CallCancelledError):
        await DeferredCalls(store).answer_call("chat", call_id, "Late")


@pytest.mark.usefixtures("virtual_store_clock")
async def test_queued_message_waits_for_the_deadline(reopen_conversation, start_export, closed_statuses):
    await start_export("queue")
    start_time = anyio.current_time()
    conversation = reopen_conversation()
    await conversation.send("Next")
    assert 59 < anyio.current_time() - start_time < 62
    assert conversation.messages[-2]["content"] == "Next"
    assert closed_statuses == ["failed"]
