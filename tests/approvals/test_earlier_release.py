"""A process of the previous release shares the store. These are its statements."""

import json

import pytest

from session_router import Schema, Store, StoreError

from ..store.support import execute_sql
from .support import REQUESTS_TABLE, asyncio_only, on_each_database
from .team_support import TEAM, attach_team_router, build_refund_input, request_refund

pytestmark = [pytest.mark.anyio, asyncio_only]


async def resolve_as_earlier_release(location, request, state):
    statement = (
        f"UPDATE {REQUESTS_TABLE} SET state = ?, answer = ?, for_session = 0, receipt = 'nonce', private = NULL, "
        "settled_at = {now} WHERE inbox = '' AND id = ? AND state = 'pending' AND deadline > {now}"
    )
    values = [state, json.dumps({"by": "dee", "reason": ""}), request.id]
    await Store(location).transact(Schema("approvals", [[]]), lambda tx: tx.execute(statement, values).rowcount)


@pytest.mark.slow
@on_each_database
async def test_earlier_release_cannot_resolve_a_restricted_request(approval_harness):
    async with attach_team_router(approval_harness, **TEAM):
        _, request = await request_refund(approval_harness)
    for state in ("allowed", "denied"):
        with pytest.raises(StoreError, match="upgrade_session_router"):
            await resolve_as_earlier_release(approval_harness.location, request, state)
    assert await approval_harness.inbox.pending() == [request]


async def test_earlier_release_resolves_a_plain_request_and_the_feed_reports_it(approval_harness):
    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request()
        cursor = (await approval_harness.inbox.read_changes()).cursor
        await resolve_as_earlier_release(approval_harness.location, request, "allowed")
        assert await approval_harness.wait_for_decision(call) == ("allow", None)
    (allowed,) = (await approval_harness.inbox.read_changes(cursor)).requests
    assert (allowed.status, allowed.input) == ("allowed by dee", None)


async def test_earlier_release_reads_an_allow_of_changed_input_as_a_denial(approval_harness):
    async with attach_team_router(approval_harness):
        _, request = await request_refund(approval_harness)
        await approval_harness.inbox.allow(request.id, by="ana", updated_input=build_refund_input(2000))
    ((state, answer),) = execute_sql(approval_harness.location, f"SELECT state, answer FROM {REQUESTS_TABLE}")
    assert (state, list(json.loads(answer))) == ("denied", ["by", "reason"])
