"""An external id has one session, despite races, lost responses and cancellations."""

from functools import partial

import anyio
import pytest

from session_router import APIError, Context, NotFoundError

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from .support import call_work_tool, echo_message

pytestmark = pytest.mark.anyio
CREATE_ROUTE = "POST /v1/sessions"


@pytest.fixture
async def get_session(sim):
    options = {"agent": sim.agent(echo_message), "environment_id": sim.environment()}
    return lambda service, external_id="ticket-42", **fields: service.get_or_create_session(
        external_id, **(options | fields)
    )


async def list_session_ids(sim):
    async with sim.client() as client:
        return [session["id"] async for session in client.list_sessions()]


async def test_racing_replicas_get_one_session_with_the_routers_tools(sim, router, cluster, get_session):
    @router.tool
    async def work(ctx: Context) -> str:
        return f"{ctx.session.external_id} {ctx.session.title} {ctx.session.metadata}"

    services = [await cluster.start() for _ in range(3)]
    fields = {"agent": sim.agent(call_work_tool), "title": "Refund", "metadata": {"tenant": "acme"}}
    session_ids = set()

    async def record_session_id(service):
        session_ids.add(await get_session(service, "ticket 42", **fields))

    async with anyio.create_task_group() as tasks:
        for service in services * 4:
            tasks.start_soon(record_session_id, service)
    assert list(session_ids) == await list_session_ids(sim)
    outcome = await services[0].run(*session_ids, "Go", timeout=60)
    assert outcome.text == "ticket 42 Refund {'tenant': 'acme'}"
    assert await get_session(services[1], "ticket-43") not in session_ids


@pytest.mark.parametrize("is_accepted", [True, False])
@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_lost_response_ends_with_one_session(sim, cluster, get_session, is_accepted, is_cancelled):
    service = await cluster.start()
    sim.faults.hang(CREATE_ROUTE, accepted=is_accepted)
    with anyio.move_on_after(1 if is_cancelled else None):
        await get_session(service)
    assert [await get_session(await cluster.start())] == await list_session_ids(sim)


async def test_failed_search_creates_no_second_session(sim, cluster, get_session):
    service = await cluster.start()
    sim.faults.drop(CREATE_ROUTE, accepted=True)
    sim.faults.fail("GET /v1/sessions", status=403, times=float("inf"))
    for _ in range(2):
        with pytest.raises(APIError):
            await get_session(service)
    sim.faults.clear()
    assert [await get_session(service)] == await list_session_ids(sim)


@pytest.mark.parametrize("operation", ["archive_session", "delete_session"])
@pytest.mark.parametrize("park_after", [0, 1000])
async def test_replacement_gets_its_context_first_and_no_redelivery(sim, cluster, get_session, operation, park_after):
    service = await cluster.start(park_after=park_after)
    previous_ids = []

    async def build_context(previous_session_id):
        previous_ids.append(previous_session_id)
        await anyio.sleep(30)  # longer than the lease
        return previous_session_id and "context"

    get_with_context = partial(get_session, service, on_create=build_context)
    first_id = await get_with_context()
    await service.run(first_id, "one", idempotency_key="d1", timeout=60)
    await anyio.sleep(5)
    async with sim.client() as client:
        await getattr(client, operation)(first_id)

        async def deliver_message(text, key):
            await service.run(await get_with_context(), text, idempotency_key=key, timeout=60)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(deliver_message, "one", "d1")
            tasks.start_soon(deliver_message, "two", "d2")
        messages = client.list_events(await get_with_context(), types=["user.message"])
        assert [event.text async for event in messages] == ["context", "two"]
    assert previous_ids == [None, first_id]


async def test_message_that_a_deleted_session_never_got_goes_to_its_replacement(sim, cluster, get_session):
    service = await cluster.start(park_after=0)
    first_id = await get_session(service)
    await service.run(first_id, "one", timeout=60)
    await wait_until(lambda: not sim.streams)
    async with sim.client() as client:
        await client.delete_session(first_id)
    await service.send(first_id, "two", idempotency_key="d2")
    await anyio.sleep(5)
    outcome = await service.run(await get_session(service), "two", idempotency_key="d2", timeout=60)
    assert outcome.text == "Echo two"


async def test_existing_session_is_returned_during_an_outage(sim, cluster, get_session):
    service = await cluster.start()
    session_id = await get_session(service)
    sim.faults.fail(status=503, times=float("inf"))
    with anyio.fail_after(6):
        assert await get_session(service) == session_id


async def test_remove_forgets_the_external_id(cluster, get_session):
    service = await cluster.start()
    session_id = await get_session(service)
    await service.remove(session_id)
    assert await get_session(service) != session_id


@pytest.mark.parametrize(
    ("arguments", "error_class", "message"),
    [
        ({"external_id": 42}, ValueError, "external_id"),
        ({"external_id": "x" * 401}, ValueError, "external_id"),
        ({"metadata": {str(index): "" for index in range(16)}}, ValueError, "15 keys"),
        ({"titel": "Refund"}, TypeError, "title"),
        ({"agent": "agent_missing"}, NotFoundError, "agent"),
    ],
)
async def test_bad_input_creates_nothing_and_releases_the_claim(
    sim, cluster, get_session, arguments, error_class, message
):
    service = await cluster.start()
    with pytest.raises(error_class, match=message):
        await get_session(service, **arguments)
    assert await list_session_ids(sim) == []
    with anyio.fail_after(1):
        await get_session(service)
