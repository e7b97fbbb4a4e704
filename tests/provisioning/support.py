TOOLSET = {"type": "agent_toolset_20260401"}
CREATE = "POST /v1/sessions"


async def reply(agent):
    await agent.say("Done.")


def list_request_lines(sim):
    return [f"{request.method} {request.path}" for request in sim.requests]


def list_live_sessions(sim):
    return [sim_session for sim_session in sim.sessions.values() if not sim_session.deleted]


def list_received_types(sim):
    [sim_session] = list_live_sessions(sim)
    return [event["type"] for event in sim_session.received]


def assert_only_reads(sim):
    assert [line for line in list_request_lines(sim) if not line.startswith("GET ")] == []
