"""Named approvers and required approvals."""

import contextlib

import pytest

from session_handlers import Inbox
from session_handlers.approvals import InvalidAnswerError, NotEligibleError, NotPendingError
from session_router import Store

from ..store.support import run_concurrently
from .support import asyncio_only, on_each_database, wait_for_result
from .team_support import TEAM, attach_team_router, request_refund, wait_for_result_text

pytestmark = [pytest.mark.anyio, asyncio_only]


@pytest.mark.parametrize("approvers", [None, ["josé", "bo"]])
@pytest.mark.slow
async def test_one_person_counts_once_however_the_name_is_spelled(approval_harness, approvers):
    inbox = approval_harness.inbox
    async with attach_team_router(approval_harness, approvers=approvers, required_approvals=2):
        call, request = await request_refund(approval_harness)
        for name in (
            "josé",
            "josé",
            "JOSÉ",
            " josé\t",
            "jose\u0301",
            "ｊｏｓé",
            "jo\u200bsé",
            "josé\u00a0",
            "jose\u034f\u0301",
        ):
            assert (await inbox.allow(request.id, by=name)).status == "pending (1 of 2 approvals: josé)"
        assert (await inbox.allow(request.id, by="bo")).status == "allowed by josé, bo"
        assert await wait_for_result_text(approval_harness, call) == "Refunded 5000"


async def test_only_named_approvers_answer_and_any_of_their_denials_is_final(approval_harness):
    inbox = approval_harness.inbox
    async with attach_team_router(approval_harness, **TEAM):
        call, request = await request_refund(approval_harness)
        for answer in (inbox.allow, inbox.deny):
            with pytest.raises(NotEligibleError, match="Its approvers are ana, bo, cy"):
                await answer(request.id, by="dee")
        await inbox.allow(request.id, by="ana")
        assert (await inbox.deny(request.id, "Too much", by="CY")).status == "denied by cy"
        with pytest.raises(NotPendingError):
            await inbox.allow(request.id, by="bo")
        assert "Too much" in await wait_for_result_text(approval_harness, call)


@pytest.mark.slow
@on_each_database
async def test_concurrent_allows_are_each_counted_once(approval_harness):
    async def allow_request(name):
        with contextlib.suppress(NotPendingError):
            await Inbox(Store(approval_harness.location)).allow(request.id, by=name)

    async with attach_team_router(approval_harness, required_approvals=4):
        call, request = await request_refund(approval_harness)
        await run_concurrently(*map(allow_request, ["ana", "Ana", "ANA", "bo", "bo", "cy"]))
        approvals = (await approval_harness.inbox.get(request.id)).approvals
        assert sorted(approval.by.lower() for approval in approvals) == ["ana", "bo", "cy"]
        await run_concurrently(*map(allow_request, ["dee", "eve", "flo"]))
        assert len((await approval_harness.inbox.get(request.id)).approvals) == 4
        assert await wait_for_result_text(approval_harness, call) == "Refunded 5000"


@pytest.mark.slow
async def test_session_grant_never_applies_to_a_restricted_request(approval_harness):
    async with attach_team_router(approval_harness):
        call, request = await request_refund(approval_harness)
        await approval_harness.inbox.allow(request.id, by="ana", for_session=True)
        await wait_for_result_text(approval_harness, call)
    async with attach_team_router(approval_harness, approvers=["ana"]):
        _, request = await request_refund(approval_harness)
        with pytest.raises(InvalidAnswerError, match="Allow it once"):
            await approval_harness.inbox.allow(request.id, by="ana", for_session=True)


@pytest.mark.slow
async def test_stricter_rule_after_a_restart_reopens_an_undelivered_allow(approval_harness):
    async with attach_team_router(approval_harness):
        call, request = await request_refund(approval_harness)
    await approval_harness.inbox.allow(request.id, by="ana", for_session=True)
    async with attach_team_router(approval_harness, **TEAM):
        (reopened,) = await wait_for_result(approval_harness.inbox.pending)
        assert reopened.status == "pending (1 of 2 approvals: ana)"
        await approval_harness.inbox.allow(request.id, by="bo")
        assert await wait_for_result_text(approval_harness, call) == "Refunded 5000"


@pytest.mark.slow
async def test_slack_member_id_and_name_do_not_both_count_unless_they_are_named(approval_harness):
    async with attach_team_router(approval_harness, required_approvals=2):
        _, request = await request_refund(approval_harness)
        await approval_harness.inbox.allow(request.id, by="ana")
        with pytest.raises(NotEligibleError, match="same person"):
            await approval_harness.inbox.allow(request.id, by="slack:UANA")


@pytest.mark.slow
async def test_retried_commit_repeats_no_answer(approval_harness):
    class RepeatingStore(Store):
        async def transact(self, *arguments, **options):
            await super().transact(*arguments, **options)
            return await super().transact(*arguments, **options)

    inbox = Inbox(RepeatingStore(approval_harness.location))
    async with attach_team_router(approval_harness, **TEAM):
        _, request = await request_refund(approval_harness)
        assert (await inbox.allow(request.id, by="ana")).state == "pending"
        assert (await inbox.allow(request.id, by="bo")).state == "allowed"
