"""Selected and reloaded policies in a service."""

import pytest

from session_handlers import Policy, PolicySelector

from ..clocks import virtual_time  # noqa: F401
from ..session.support import register_work_tool
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import call_work_tool, echo_message
from .test_suspension import create_parked_session, start_inbox_service

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("new_verdict", ["escalate", "deny"])
async def test_parked_request_is_checked_against_reloaded_rules(sim, router, cluster, tmp_path, new_verdict):
    path = tmp_path / "policy.toml"
    path.write_text('otherwise = "allow"\nescalate = ["work"]')
    policy = Policy.load(path)
    router.include(PolicySelector(lambda ctx: policy))
    tool_runs = register_work_tool(router)
    service, inbox = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    path.write_text(f'otherwise = "allow"\n{new_verdict} = ["work"]')
    policy.reload()
    (request,) = await inbox.pending()
    await inbox.allow(request.id, by="ana")
    await service.wait(sim_session.id, 10)
    assert len(tool_runs) == (new_verdict == "escalate")


async def test_created_session_gets_the_permissions_of_its_policy(sim, router, cluster):
    policies = {"ticket-1": Policy(otherwise="allow", deny=["Bash(rm *)"]), "ticket-2": Policy(otherwise="allow")}
    router.include(PolicySelector(lambda ctx: policies[ctx.session.external_id]))
    service = await cluster.start()
    agent = sim.agent(echo_message, tools=[{"type": "agent_toolset_20260401"}])
    for external_id, asking_count in ("ticket-1", 1), ("ticket-2", 0):
        session_id = await service.get_or_create_session(external_id, agent=agent, environment_id=sim.environment())
        assert str(sim.sessions[session_id].fields["agent"]["tools"]).count("always_ask") == asking_count
        assert "Go" in (await service.run(session_id, "Go")).text
