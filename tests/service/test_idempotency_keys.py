"""A message with an idempotency key is sent once, and every `run` with that key returns its outcome."""

import anyio
import pytest

from session_router import Done, IdempotencyError, PendingMessageError, Schema, SessionError

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from .support import echo_after_delay, echo_message, list_received_messages

pytestmark = pytest.mark.anyio


async def add_session(sim, service, script=echo_message, **options):
    sim_session = sim.session(script, **options)
    await service.add(sim_session.id)
    return sim_session


async def test_concurrent_repeats_on_two_replicas_share_one_turn(sim, cluster):
    services = [await cluster.start(), await cluster.start()]
    sim_session = await add_session(sim, services[0], echo_after_delay)
    outcomes = []

    async def run_turn(service):
        outcomes.append(await service.run(sim_session.id, "hi", idempotency_key="d1", timeout=60))

    async with anyio.create_task_group() as tasks:
        for service in services * 3:
            tasks.start_soon(run_turn, service)
    assert [outcome.text for outcome in outcomes] == ["Echo hi"] * 6
    assert list_received_messages(sim_session) == ["hi"]


@pytest.mark.parametrize("first_call", ["send", "run", "timeout"])
async def test_repeat_gets_the_first_outcome_after_later_turns_and_a_restart(sim, cluster, first_call):
    service = await cluster.start()
    sim_session = await add_session(sim, service, echo_after_delay)
    if first_call == "send":
        await service.send(sim_session.id, "one", idempotency_key="d1")
    elif first_call == "run":
        await service.run(sim_session.id, "one", idempotency_key="d1")
    else:
        with pytest.raises(TimeoutError):
            await service.run(sim_session.id, "one", idempotency_key="d1", timeout=1)
    await wait_until(lambda: list_received_messages(sim_session))
    await cluster.stop(service)
    service = await cluster.start()
    await service.wait(sim_session.id, timeout=60)
    await service.run(sim_session.id, "two", timeout=60)
    await service.send(sim_session.id, "one", idempotency_key="d1")
    outcome = await service.run(sim_session.id, "one", idempotency_key="d1", timeout=60)
    assert isinstance(outcome, Done)
    assert outcome.text == "Echo one"
    assert list_received_messages(sim_session) == ["one", "two"]


async def test_key_belongs_to_one_content_and_one_session(sim, cluster):
    service = await cluster.start()
    first = await add_session(sim, service)
    second = await add_session(sim, service)
    await service.run(first.id, "one", idempotency_key="d1")
    with pytest.raises(IdempotencyError, match="another message"):
        await service.send(first.id, "other", idempotency_key="d1")
    with pytest.raises(IdempotencyError):
        await service.run(first.id, "one", system="Be brief.", idempotency_key="d1")
    assert (await service.run(second.id, "other", idempotency_key="d1")).text == "Echo other"
    assert list_received_messages(first) == ["one"]


async def test_rejected_message_frees_its_key(sim, cluster):
    service = await cluster.start()
    sim_session = await add_session(sim, service)
    sim.faults.fail("POST */events", status=400)
    with pytest.raises(SessionError, match="BadRequestError"):
        await service.run(sim_session.id, "bad", idempotency_key="d1", timeout=60)
    assert (await service.run(sim_session.id, "good", idempotency_key="d1", timeout=60)).text == "Echo good"


async def test_shutdown_does_not_withdraw_a_message_that_a_repeat_relies_on(sim, cluster):
    service = await cluster.start()
    sim.faults.fail("GET *", status=503, times=float("inf"))
    sim_session = await add_session(sim, service)

    async def run_turn():
        with pytest.raises(PendingMessageError):
            await service.run(sim_session.id, "hi", idempotency_key="d1")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_turn)
        await anyio.wait_all_tasks_blocked()
        await service.send(sim_session.id, "hi", idempotency_key="d1")
        await cluster.stop(service)
    sim.faults.clear()
    service = await cluster.start()
    assert (await service.wait(sim_session.id, timeout=60)).text == "Echo hi"


async def test_expired_key_is_forgotten_with_its_outcome(sim, cluster):
    service = await cluster.start(sweep_every=1)
    sim_session = await add_session(sim, service)
    await service.run(sim_session.id, "hi", idempotency_key="d1")
    schema = Schema("test", [])
    update = "UPDATE session_router_idempotency_keys SET expires_at = 0"
    await cluster.store.transact(schema, lambda tx: tx.execute(update).rowcount)
    await anyio.sleep(3)
    query = "SELECT count(outcome) FROM session_router_letters"
    assert await cluster.store.transact(schema, lambda tx: tx.execute(query).fetchone()[0]) == 0
    await service.run(sim_session.id, "again", idempotency_key="d1")
    assert list_received_messages(sim_session) == ["hi", "again"]


@pytest.mark.parametrize("key", ["", " ", 7, "k" * 1001])
async def test_malformed_key_is_refused(sim, cluster, key):
    service = await cluster.start()
    sim_session = await add_session(sim, service)
    with pytest.raises(ValueError, match="idempotency_key"):
        await service.send(sim_session.id, "hi", idempotency_key=key)
