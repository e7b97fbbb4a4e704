"""A session's title and metadata are current, and cost no request."""

import pytest

from ..clocks import wait_until

pytestmark = pytest.mark.anyio


async def reply(agent):
    await agent.say("Hello")


async def test_title_and_metadata_follow_updates(sim, client, router):
    sim_session = sim.session(reply, title="Ticket", metadata={"tenant": "acme", "plan": "free"})
    async with router.attach(client, sim_session.id) as session:
        assert session.title == "Ticket"
        assert session.metadata == {"tenant": "acme", "plan": "free"}
        assert session.external_id is None
        await client.update_session(session.id, title="Refund", metadata={"plan": None})
        await wait_until(lambda: session.title == "Refund")
        assert session.metadata == {"tenant": "acme"}


async def test_old_updates_do_not_restore_cleared_metadata(sim, client, router):
    sim_session = sim.session(reply)
    await client.update_session(sim_session.id, metadata={"tenant": "acme"})
    await client.update_session(sim_session.id, metadata={"tenant": None})
    async with router.attach(client, sim_session.id) as session:
        assert session.metadata == {}
