"""Approval requests and questions of a conversation."""

import pytest

from session_handlers import Inbox
from session_handlers.approvals import Questions
from session_router import Store
from session_router.testing import Says

from ..approvals.team_support import build_refund_input, create_team_router
from ..store.virtual import inline_worker_threads  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.fixture
async def inbox(anyio_backend):
    async with Store(":memory:") as store:
        yield Inbox(store)


async def test_hook_sees_the_last_messages_and_can_answer_with_changed_input(sim, router, create_conversation, inbox):
    router.include(create_team_router(inbox))
    seen = []

    @inbox.on_request
    async def lower_refund(request):
        allowed = await inbox.allow(request.id, by="ana", updated_input=build_refund_input(2000))
        seen.append((request.user_message, request.agent_message, allowed.state))

    sim.messages.reply(Says("Refunding.", Says.call("refund", build_refund_input())), "Done")
    conversation = create_conversation(store=inbox.store)
    await conversation.send("It broke")
    assert seen == [("It broke", "Refunding.", "allowed")]
    assert "Refunded 2000" in str(conversation.messages)


@pytest.mark.parametrize("by", ["ana", "message"])
async def test_question_is_answered_between_turns(sim, router, create_conversation, inbox, by):
    router.include(inbox, Questions(inbox))
    sim.messages.reply(Says(Says.call("ask_user", {"question": "Which colour?"})), "Done")
    await create_conversation(id="case-3", store=inbox.store).send("Paint it")
    (request,) = await inbox.pending(session_id="case-3")
    conversation = create_conversation(id="case-3", store=inbox.store)
    if by == "message":
        await conversation.send("Blue")
    else:
        await inbox.answer(request.id, "Blue", by=by)
        await conversation.resume()
    assert "Blue" in str(conversation.messages[2]["content"][0]["content"])
    resolved = await inbox.get(request.id)
    assert (resolved.status, resolved.answer) == (f"answered by {by}", "Blue")
