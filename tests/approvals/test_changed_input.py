"""Allows with changed input, from an inbox that shares only the store with the router."""

import json
from pathlib import Path

import pytest

from session_handlers.approvals import InputChangedError, InvalidAnswerError, _inbox

from ..store.support import execute_sql
from .support import REQUESTS_TABLE, asyncio_only, on_each_database, wait_for_result
from .team_support import TEAM, attach_team_router, build_refund_input, request_refund, wait_for_result_text

pytestmark = [pytest.mark.anyio, asyncio_only]


@pytest.fixture
async def detached_request(approval_harness, monkeypatch):
    monkeypatch.setattr(_inbox, "_CHECK_TIMEOUT", 0.01)
    async with attach_team_router(approval_harness):
        return await request_refund(approval_harness)


@pytest.mark.slow
@on_each_database
async def test_invalid_changes_leave_the_request_pending_and_a_valid_one_runs(approval_harness):
    inbox = approval_harness.inbox
    async with attach_team_router(approval_harness):
        call, request = await request_refund(approval_harness)
        for updated_input, expected_message in [
            (build_refund_input("many"), r"\$\.cents.*integer"),
            (build_refund_input(-1), r"\$\.cents"),
            ({"cents": 1}, "'order' is a required"),
            (build_refund_input(order="frozen"), "That order is frozen"),
        ]:
            with pytest.raises(InvalidAnswerError, match=expected_message) as raised:
                await inbox.allow(request.id, by="ana", updated_input=updated_input)
            assert (raised.value.request.state, raised.value.request.input) == ("pending", request.input)
        allowed = await inbox.allow(request.id, by="ana", updated_input=build_refund_input(2000))
        assert (allowed.status, allowed.changed_fields) == ("allowed by ana with changed input", ("cents",))
        assert "Refunded 2000" in await wait_for_result_text(approval_harness, call)
    assert execute_sql(approval_harness.location, f"SELECT private, private_details FROM {REQUESTS_TABLE}") == [
        (None, None)
    ]


@pytest.mark.parametrize(
    "value", [float("nan"), "x" * 2**22, json.loads("[" * 100 + "]" * 100)], ids=["not JSON", "large", "deep"]
)
@pytest.mark.slow
async def test_change_that_cannot_be_stored_is_refused(approval_harness, value):
    with pytest.raises(ValueError, match="updated_input"):
        await approval_harness.inbox.allow("any", by="ana", updated_input={"order": value})


async def test_change_to_a_built_in_tool_is_refused(approval_harness):
    async with attach_team_router(approval_harness):
        _, request = await approval_harness.create_request()
        assert not request.can_update_input
        with pytest.raises(InvalidAnswerError, match="own tools"):
            await approval_harness.inbox.allow(request.id, by="ana", updated_input={"command": "ls"})
        assert await approval_harness.inbox.pending() == [request]


@pytest.mark.slow
async def test_change_restarts_the_count_and_invalidates_what_was_shown(approval_harness):
    inbox = approval_harness.inbox
    async with attach_team_router(approval_harness, **TEAM):
        call, request = await request_refund(approval_harness)
        await inbox.allow(request.id, by="ana")
        changed = await inbox.allow(request.id, by="bo", updated_input=build_refund_input(2000))
        assert changed.status == "pending (1 of 2 approvals: bo)"
        assert (changed.input, changed.original_input) == (build_refund_input(2000), request.input)
        with pytest.raises(InputChangedError):
            await inbox.allow(request.id, by="cy", input_version=request.input_version)
        with pytest.raises(InvalidAnswerError):
            await inbox.allow(request.id, by="cy", updated_input=build_refund_input(order="frozen"))
        await inbox.allow(request.id, by="ana", input_version=changed.input_version)
        assert "Refunded 2000" in await wait_for_result_text(approval_harness, call)


@pytest.mark.slow
async def test_change_in_time_is_checked_at_the_next_attach_and_precedes_later_allows(
    approval_harness, detached_request
):
    call, request = detached_request
    inbox = approval_harness.inbox
    with pytest.raises(InvalidAnswerError, match="schema"):
        await inbox.allow(request.id, by="ana", updated_input=build_refund_input("many"))
    await inbox.allow(request.id, by="ana", updated_input=build_refund_input(2000))
    assert (await inbox.allow(request.id, by="bo")).unchecked_by == ("ana", "bo")
    execute_sql(approval_harness.location, f"UPDATE {REQUESTS_TABLE} SET deadline = deadline - 900")
    assert await approval_harness.get_state(request) == "pending"
    async with attach_team_router(approval_harness):
        assert "Refunded 2000" in await wait_for_result_text(approval_harness, call)


@pytest.mark.slow
async def test_unchecked_change_that_a_rule_denies_leaves_the_request_pending(approval_harness, detached_request):
    call, request = detached_request
    await approval_harness.inbox.allow(request.id, by="ana", updated_input=build_refund_input(order="frozen"))
    async with attach_team_router(approval_harness):
        (rejected,) = await wait_for_result(lambda: approval_harness.inbox.pending(when=lambda item: item.rejection))
        assert "That order is frozen" in rejected.rejection
        await approval_harness.inbox.allow(request.id, by="ana")
        assert await wait_for_result_text(approval_harness, call) == "Refunded 5000"
    assert b"frozen" not in b"".join(map(Path.read_bytes, Path(approval_harness.location).parent.glob("store.db*")))


@pytest.mark.slow
async def test_approvals_of_a_withdrawn_change_do_not_count_for_the_original_input(approval_harness):
    async with attach_team_router(approval_harness, **TEAM):
        _, request = await request_refund(approval_harness)
        await approval_harness.inbox.allow(request.id, by="ana", updated_input=build_refund_input(2000))
        await approval_harness.inbox.handle_missing_session(request.origin)
        (reopened,) = await wait_for_result(approval_harness.inbox.pending)
        assert (reopened.input, reopened.approvals) == (request.input, ())
