"""`on_finish(max_attempts=...)` in an attach and in a conversation."""

import anyio
import pytest

from session_router import WiringError
from session_router.testing import Says

from ..service.support import collect_outcomes, echo_message
from ..session.support import record_errors

pytestmark = pytest.mark.anyio


def register_failing_handler(router, failure_count, max_attempts):
    """Register a handler whose first `failure_count` calls raise. Return the list of each call's outcome."""
    attempts = []

    @router.on_finish(max_attempts=max_attempts)
    async def post_reply(outcome, ctx):
        attempts.append(outcome)
        if len(attempts) <= failure_count:
            raise ConnectionError

    return attempts


async def test_retries_keep_their_order_and_block_nothing_else(sim, client, router):
    attempts = register_failing_handler(router, 8, 10)
    outcomes = collect_outcomes(router)
    errors = record_errors(router)
    async with router.attach(client, sim.session(echo_message).id) as session:
        await session.run("A")
        await session.run("B")
        assert len(outcomes) == 2
        assert len(attempts) < 8
    assert attempts == [outcomes[0]] * 9 + [outcomes[1]]
    assert errors == []


async def test_exhaustion_is_reported_once_and_the_next_outcome_follows(sim, client, router):
    attempts = register_failing_handler(router, 3, 3)
    errors = record_errors(router)
    async with router.attach(client, sim.session(echo_message).id) as session:
        outcomes = [await session.run("A"), await session.run("B")]
    assert attempts == [outcomes[0]] * 3 + [outcomes[1]]
    [error] = errors
    assert isinstance(error, ConnectionError)
    assert "max_attempts is 3" in error.__notes__[0]


async def test_cancelled_attach_reports_the_retry_that_it_drops(sim, client, router):
    attempts = register_failing_handler(router, 100, 100)
    errors = record_errors(router)
    with anyio.move_on_after(20):
        async with router.attach(client, sim.session(echo_message).id) as session:
            await session.run("A")
    assert 1 < len(attempts) < 10
    [error] = errors
    assert "attach or turn ended" in error.__notes__[0]


async def test_conversation_waits_for_retries(sim, client, router):
    attempts = register_failing_handler(router, 2, 5)
    sim.messages.reply(Says("Hello"))
    await router.conversation(client, model="claude-sonnet-5", max_tokens=100).send("Hi")
    assert [outcome.text for outcome in attempts] == ["Hello"] * 3


@pytest.mark.parametrize("max_attempts", [0, 1.5, True, "3", None])
def test_invalid_max_attempts_is_refused(router, max_attempts):
    with pytest.raises(WiringError, match="max_attempts"):
        router.on_finish(max_attempts=max_attempts)
