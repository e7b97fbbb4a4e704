"""The `approvals` commands on a team's inbox."""

import pytest

from session_handlers import Inbox
from session_handlers.approvals import Questions

from ..approvals.support import wait_for_result
from ..approvals.team_support import TEAM, build_refund_input, create_team_router
from .support import parse_json_lines

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def refund_and_ask(agent):
    refund = await agent.call("refund", build_refund_input())
    answer = await agent.call("ask_user", {"question": "Anything else?"})
    await agent.say(f"{refund.text} {answer.text}")


async def test_commands_change_approve_answer_and_read_back(shell, simulator):
    inbox = Inbox(shell.default_store, poll=0.02)
    router = create_team_router(inbox, **TEAM)
    router.include(Questions(inbox))
    session_id = simulator.session(refund_and_ask).id
    async with simulator.client() as client, router.attach(client, session_id, store=inbox.store) as session:
        await session.send("It broke")
        (request,) = await wait_for_result(inbox.pending)
        assert "It broke" in await shell("approvals", "list", "--session", session_id)
        assert "1 of 2" in await shell("approvals", "allow", request.id, "--change", '{"cents": 2000}')
        assert "changed the input" in await shell("approvals", "allow", request.id, "--by", "bo", status=1)
        assert "--input-version 1" in await shell("approvals", "list", "--search", request.id)
        await shell("approvals", "allow", request.id, "--by", "bo", "--input-version", "1")
        (question,) = await wait_for_result(inbox.pending)
        await shell("approvals", "answer", question.id, "No, thanks")
        text = (await session.wait(30)).text
    assert "Refunded 2000" in text and text.endswith("No, thanks")
    history = await shell("approvals", "history")
    assert "allowed by ana, bo with changed input" in history and f"ask_user({question.question})" in history
    (line,) = parse_json_lines(await shell("approvals", "history", "--json", "--search", "thanks"))
    assert (line["answer"], line["resolved_at"][10]) == ("No, thanks", "T")


async def test_commands_list_and_revoke_a_grant(shell, simulator):
    inbox = Inbox(shell.default_store)
    session_id = simulator.session(refund_and_ask).id
    router = create_team_router(inbox)
    async with simulator.client() as client, router.attach(client, session_id, store=inbox.store) as session:
        await session.send("It broke")
        (request,) = await wait_for_result(inbox.pending)
    await inbox.allow(request.id, by="ana", for_session=True)
    assert request.id in await shell("approvals", "grants")
    assert "revoked by ana" in await shell("approvals", "revoke", request.id)
    assert await inbox.list_grants() == []
