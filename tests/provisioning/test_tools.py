"""A started session has the router's tools and the permissions that its handlers need, and the agent's own."""

import copy

import pytest
from anthropic.types.beta import BetaManagedAgentsAgent

from session_handlers import Policy, Quota
from session_router import Allow, Deny, Done, Router, WiringError
from session_router._provisioning.agent_tools import convert_to_params
from session_router.testing import SimSession

from .support import TOOLSET, assert_only_reads, list_request_lines, reply

pytestmark = pytest.mark.anyio

ALLOW = {"permission_policy": {"type": "always_allow"}}
ASK = {"permission_policy": {"type": "always_ask"}}
GITHUB = {"type": "mcp_toolset", "mcp_server_name": "github", "default_config": ALLOW}
EXTERNAL_TOOL = {"type": "custom", "name": "deploy", "description": "Deploy.", "input_schema": {"type": "object"}}


async def refund(cents: int) -> str:
    """Refund a payment."""
    return f"refunded {cents}"


async def deny_call(call, ctx):
    return Deny("No.")


async def allow_call(call, ctx):
    return Allow()


def get_permissions(session):
    """Each tool that has an entry of its own, with its permission policy or "disabled"."""
    configs = [config for tool in session.agent["tools"] for config in tool.get("configs", [tool])]
    return {
        config["name"]: (ALLOW | config)["permission_policy"]["type"] if config.get("enabled", 1) else "disabled"
        for config in configs
    }


async def test_tools_and_policy_apply_without_changing_the_agent(sim, client, router, start):
    router.tool(refund)
    router.include(Policy(deny=["Bash(rm *)", "mcp__github__delete_repo"], otherwise="allow"))
    results = []

    async def call_tools(agent):
        results.append(await agent.call("refund", {"cents": 5}))
        results.append(await agent.call("bash", {"command": "rm -rf x"}))
        results.append(await agent.call("delete_repo", server="github"))
        results.append(await agent.call("bash", {"command": "ls"}))

    agent_id = sim.agent(call_tools, tools=[TOOLSET, GITHUB, EXTERNAL_TOOL])
    stored_agent = await client.get_agent(agent_id)
    async with start(agent=agent_id) as session:
        assert isinstance(await session.run("Go"), Done)
    assert [result.allowed for result in results] == [True, False, False, True]
    assert results[0].text == "refunded 5"
    assert get_permissions(session) == {
        "bash": "always_ask",
        "delete_repo": "always_ask",
        "deploy": "always_allow",
        "refund": "always_allow",
    }
    assert await client.get_agent(agent_id) == stored_agent
    assert sim.refusals == []


async def test_approvers_get_confirmations_without_relaxing_the_agent(sim, router, start):
    router.approver(tool=["Bash", "write", "edit", "mcp__github__merge", "deploy"])(deny_call)
    router.tool(refund, permission="allow")
    configs = [
        {"name": "bash", "enabled": True},
        {"name": "edit", "enabled": True, "permission_policy": {"type": "auto"}},
        {"name": "web_fetch", "enabled": True, "allowed_domains": ["example.com"], **ASK},
    ]
    toolset = TOOLSET | {"default_config": {"enabled": False}, "configs": configs}
    stale_refund = router.tool_definitions()[0] | ASK | {"description": "Old."}
    async with start(agent=sim.agent(reply, tools=[toolset, GITHUB, EXTERNAL_TOOL, stale_refund])) as session:
        permissions = get_permissions(session)
    assert permissions == dict.fromkeys(["bash", "web_fetch", "merge", "deploy", "refund", "edit"], "always_ask")
    assert session.agent["tools"][0]["default_config"]["enabled"] is False
    assert session.agent["tools"][0]["configs"][2]["allowed_domains"] == ["example.com"]
    assert session.agent["tools"][-1]["description"] == "Refund a payment."


async def test_version_that_was_read_is_pinned(sim, client, router, start):
    router.tool(refund)
    agent_id = sim.agent(reply, tools=[TOOLSET])
    await client.update_agent(agent_id, tools=[])
    async with start(agent=agent_id):
        pass
    async with start(agent={"type": "agent", "id": agent_id, "version": 1}):
        pass
    agents = [request.body["agent"] for request in sim.requests if request.path == "/v1/sessions"]
    assert [(agent["version"], len(agent["tools"])) for agent in agents] == [(2, 1), (1, 2)]


async def test_overrides_of_the_caller_are_extended(sim, router, start):
    router.tool(refund)
    agent_id = sim.agent(reply, tools=[TOOLSET])
    overrides = {"type": "agent_with_overrides", "id": agent_id, "system": "Be brief.", "tools": [EXTERNAL_TOOL]}
    async with start(agent=overrides) as session:
        assert (session.agent["system"], list(get_permissions(session))) == ("Be brief.", ["deploy", "refund"])
    assert overrides["tools"] == [EXTERNAL_TOOL]


async def test_agent_objects_of_the_sdk_are_accepted(sim, client, start):
    toolset = TOOLSET | {"configs": [{"name": "web_fetch"}]}
    agent = BetaManagedAgentsAgent.model_validate(await client.get_agent(sim.agent(reply, tools=[toolset])))
    async with start(agent=agent) as session:
        assert session.agent["id"] == agent.id
    tool_with_nulls = agent.tools[0].model_dump()
    assert tool_with_nulls["configs"][0]["allowed_domains"] is None
    assert convert_to_params(tool_with_nulls) == session.agent["tools"][0]


@pytest.mark.parametrize("guard", ["policy", "approver"])
@pytest.mark.parametrize("roster", ["coordinator", "subagents", "workflows"])
async def test_predefined_subagent_that_would_not_ask_is_rejected(sim, client, router, start, guard, roster):
    if guard == "policy":
        router.include(Policy(deny=["Bash(rm *)"], otherwise="allow"))
    else:
        router.approver(tool="bash")(deny_call)
    worker_id = sim.agent(reply, name="worker", tools=[TOOLSET])
    multiagent = {"type": "multiagent_20261001", roster: {"type": "enabled", "predefined_agents": [worker_id]}}
    if roster == "coordinator":
        multiagent = {"type": "coordinator", "agents": [worker_id]}
    agent_id = sim.agent(reply, tools=[TOOLSET], multiagent=multiagent)
    # The roster is pinned to the version that does not ask.
    await client.update_agent(worker_id, tools=[TOOLSET | {"default_config": ASK}])
    sim.requests.clear()
    with pytest.raises(WiringError, match=r"(?s)'worker'.*Update that agent"):
        async with start(agent=agent_id, files={"a.txt": b"a"}):
            pass
    assert_only_reads(sim)
    async with start(agent=sim.agent(reply, tools=[TOOLSET], multiagent=multiagent)) as session:
        assert get_permissions(session) == {"bash": "always_ask"}


@pytest.mark.parametrize(
    ("multiagent", "where", "expected"),
    [
        ({"type": "coordinator", "agents": [{"type": "self"}]}, {"thread": "children"}, {"bash": "always_ask"}),
        ({"type": "multiagent_20261001"}, {"agent": "helper"}, {"bash": "always_ask"}),
        (None, {"agent": "helper"}, {}),
    ],
)
async def test_copies_and_inline_agents_are_guarded_by_the_override(sim, router, start, multiagent, where, expected):
    router.approver(tool="bash", **where)(deny_call)
    async with start(agent=sim.agent(reply, tools=[TOOLSET], multiagent=multiagent)) as session:
        assert get_permissions(session) == expected
    assert sum(line.startswith("GET /v1/agents") for line in list_request_lines(sim)) == 1


async def test_copy_that_lists_the_stored_tools_is_accepted(sim, router, start, monkeypatch):
    def serialize_with_stored_copy(sim_session):
        session = copy.deepcopy(serialize_object(sim_session))
        session["agent"]["multiagent"]["agents"][0]["tools"] = [TOOLSET]
        return session

    serialize_object = SimSession.serialize_object
    monkeypatch.setattr(SimSession, "serialize_object", serialize_with_stored_copy)
    router.include(Policy(deny=["Bash(rm *)"], otherwise="allow"))
    multiagent = {"type": "coordinator", "agents": [{"type": "self"}]}
    async with start(agent=sim.agent(reply, tools=[TOOLSET], multiagent=multiagent)) as session:
        assert isinstance(await session.run("Go"), Done)


async def test_bare_name_is_guarded_on_each_mcp_server(sim, router, start):
    router.approver(tool="merge")(deny_call)
    asking_server = {"type": "mcp_toolset", "mcp_server_name": "gitlab"}
    async with start(agent=sim.agent(reply, tools=[GITHUB, asking_server])) as session:
        assert get_permissions(session) == {"merge": "always_ask"}


async def test_predefined_subagent_with_auto_is_rejected(sim, router, start):
    router.approver(tool="bash")(deny_call)
    toolset = TOOLSET | {"default_config": {"permission_policy": {"type": "auto"}}}
    multiagent = {"type": "coordinator", "agents": [sim.agent(reply, name="worker", tools=[toolset])]}
    with pytest.raises(WiringError, match=r"(?s)'worker'.*Update that agent"):
        async with start(agent=sim.agent(reply, tools=[toolset], multiagent=multiagent)):
            pass
    assert_only_reads(sim)


async def test_quota_needs_an_approver_that_can_allow_its_tool(sim, router, start):
    router.include(Quota("mcp__github__merge", limit=1, window=60))
    results = []

    async def merge_twice(agent):
        results.extend([await agent.call("merge", server="github") for _ in range(2)])

    agent_id = sim.agent(merge_twice, tools=[GITHUB])
    with pytest.raises(WiringError, match="Every call of 'mcp__github__merge' would be denied"):
        async with start(agent=agent_id):
            pass
    assert_only_reads(sim)
    router.approver(tool="merge")(allow_call)
    async with start(agent=agent_id) as session:
        await session.run("Go")
    assert [result.allowed for result in results] == [True, False]


async def test_stored_copy_with_an_older_schema_is_replaced(sim, router, start):
    router.tool(refund)
    [definition] = router.tool_definitions()
    stored_copy = definition | ASK | {"input_schema": {"type": "object"}}
    async with start(agent=sim.agent(reply, tools=[stored_copy])) as session:
        assert session.agent["tools"] == [definition | ASK]


@pytest.mark.parametrize("name", ["deploy", "bash"])
async def test_clashing_tool_name_is_rejected(sim, router, start, name):
    router.tool(refund, name=name)
    with pytest.raises(WiringError, match=f"'{name}' clashes"):
        async with start(agent=sim.agent(reply, tools=[TOOLSET, EXTERNAL_TOOL]), files={"a.txt": b"a"}):
            pass
    assert_only_reads(sim)


async def test_too_many_tools_are_rejected(sim, router, start):
    router.tool(refund)
    tools = [EXTERNAL_TOOL | {"name": f"tool_{index}"} for index in range(248)]
    with pytest.raises(WiringError, match="257 tools"):
        async with start(agent=sim.agent(reply, tools=[TOOLSET, *tools])):
            pass
    assert_only_reads(sim)


async def test_hook_selects_permissions_by_metadata(sim, router, start):
    nested_router = Router()
    router.include(nested_router)

    @nested_router.before_create
    def restrict_trials(draft):
        if draft.metadata["plan"] == "trial":
            draft.tools[0]["configs"].append({"name": "bash", **ASK})

    router.approver(allow_call)
    for plan, expected in ("trial", {"bash": "always_ask"}), ("paid", {}):
        async with start(metadata={"plan": plan}) as session:
            assert get_permissions(session) == expected
    with pytest.raises(WiringError, match="is a function"):
        router.before_create("not callable")
