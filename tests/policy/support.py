"""Helpers for the policy tests."""

import anyio


async def route_calls(sim, client, router, *calls):
    """Emit `calls` in a new session. Return the confirmation results and every event that the session received."""
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        for call in calls:
            sim_session.emit(call)
            await anyio.sleep(1)
    return [event["result"] for event in sim_session.received if "result" in event], sim_session.received
