"""Filters, paging, history, grants and the change feed."""

import contextlib

import anyio
import pytest

from session_handlers import Inbox
from session_handlers.approvals import InvalidAnswerError

from ..store.support import execute_sql
from .support import REQUESTS_TABLE, asyncio_only, create_escalating_router, on_each_database

pytestmark = [pytest.mark.anyio, asyncio_only]


def list_ids(requests):
    return [request.id for request in requests]


async def create_requests(approval_harness, count):
    async with approval_harness.attach_router():
        calls = [approval_harness.emit_call(command=f"make Target{index}") for index in range(count)]
        return [await approval_harness.wait_for_request(call) for call in calls]


@pytest.mark.slow
@on_each_database
async def test_filters_and_pages(approval_harness):
    inbox = approval_harness.inbox
    requests = await create_requests(approval_harness, 4)
    other_session = approval_harness.sim.session()
    other_session.fields |= {"title": "Staging", "metadata": {"tenant": "acme"}}
    async with approval_harness.attach_router(sim_session=other_session):
        _, other = await approval_harness.create_request(sim_session=other_session)
    for filters in ({"session_id": other_session.id}, {"metadata": {"tenant": "acme"}}, {"search": "STAGING make"}):
        assert await inbox.pending(**filters) == [other]
    assert await inbox.pending(search="target2", tool="bash", kind="approval", approver="ana") == [requests[2]]
    assert await inbox.pending(session_id="") == await inbox.pending(session_id="\x00") == []
    assert await inbox.pending(limit=2) == requests[:2]
    await inbox.deny(requests[1].id, by="ana")
    assert await inbox.pending(limit=2, after=requests[1].id, when=lambda item: not item.title) == requests[2:]


@pytest.mark.parametrize("options", [{"tenant": "acme"}, {"limit": 0}, {"after": "unknown"}, {"state": "done"}])
async def test_invalid_listing_options_are_rejected(approval_harness, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        await approval_harness.inbox.pending(**options)


@pytest.mark.parametrize("keep_inputs", [False, True])
async def test_history_says_who_what_when_and_why(approval_harness, keep_inputs):
    inbox = approval_harness.inbox
    router = create_escalating_router(Inbox(approval_harness.location, keep_inputs=keep_inputs))
    async with approval_harness.attach_router(router):
        _, first = await approval_harness.create_request()
        _, second = await approval_harness.create_request()
    await inbox.deny(second.id, "Not today", by="bo")
    await anyio.sleep(0.002)  # the resolution of SQLite's clock
    await inbox.allow(first.id, by="ana")
    allowed, denied = await inbox.list_resolved()
    assert (allowed.status, denied.status, denied.reason) == ("allowed by ana", "denied by bo", "Not today")
    assert denied.created_at < denied.resolved_at < allowed.resolved_at
    assert (denied.tool, denied.input) == ("bash", second.input if keep_inputs else None)
    assert await inbox.list_resolved(after=allowed.id) == await inbox.list_resolved(state="denied") == [denied]


@pytest.mark.slow
@on_each_database
async def test_revoking_a_grant_revokes_its_duplicates_and_escalates_later_calls(approval_harness):
    inbox = approval_harness.inbox
    async with approval_harness.attach_router():
        requests = [(await approval_harness.create_request())[1] for _ in range(2)]
        with pytest.raises(InvalidAnswerError, match="not a session grant"):
            await inbox.revoke_grant(requests[0].id, by="bo")
        for request in requests:
            await inbox.allow(request.id, by="ana", for_session=True)
        assert list_ids(await inbox.list_grants(session_id=requests[0].session_id)) == list_ids(requests)
        assert (await inbox.revoke_grant(requests[0].id, by="bo")).revoked_by == "bo"
        assert await inbox.list_grants() == []
        await approval_harness.create_request()


@pytest.mark.slow
@on_each_database
async def test_feed_lists_the_pending_requests_and_then_only_changes(approval_harness):
    inbox = approval_harness.inbox
    earlier, first, second, third = await create_requests(approval_harness, 4)
    await inbox.deny(earlier.id, by="ana")
    page = await inbox.read_changes(limit=2)
    assert (page.requests, page.is_reset, page.has_more) == ([first, second], True, True)
    denied = await inbox.deny(first.id, by="bo")
    page = await inbox.read_changes(page.cursor, limit=2)
    assert (page.requests, page.is_reset) == ([third], False)
    page = await inbox.read_changes(page.cursor)
    assert page.requests == [denied]
    assert (await inbox.read_changes(page.cursor)).requests == []
    execute_sql(approval_harness.location, f"UPDATE {REQUESTS_TABLE} SET deadline = deadline - 900")
    assert [request.state for request in (await inbox.read_changes(page.cursor)).requests] == ["expired"] * 2
    for cursor in ("nonsense", "999999..0"):
        assert (await inbox.read_changes(cursor)).is_reset


@pytest.mark.slow
@pytest.mark.parametrize("location", ["postgresql"], indirect=True)
async def test_feed_reports_a_change_that_commits_after_a_later_one(approval_harness):
    psycopg = pytest.importorskip("psycopg")
    inbox = approval_harness.inbox
    slow, fast = await create_requests(approval_harness, 2)
    page = await inbox.read_changes()
    with contextlib.closing(psycopg.connect(approval_harness.location)) as connection:
        connection.execute(f"UPDATE {REQUESTS_TABLE} SET state = 'withdrawn' WHERE id = %s", [slow.id])
        await inbox.allow(fast.id, by="ana")
        page = await inbox.read_changes(page.cursor)
        assert list_ids(page.requests) == [fast.id]
        connection.commit()
    assert list_ids((await inbox.read_changes(page.cursor)).requests) == [slow.id]
