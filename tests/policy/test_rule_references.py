"""Rules that name a tool or an agent take effect in a session, or raise an error."""

import functools

import pytest

from session_handlers import Policy, PolicyError, Rule

from ..session.support import build_custom_call
from .support import route_calls

pytestmark = pytest.mark.anyio

STAGING_ONLY = Rule("deploy", input={"target": "staging"})


@pytest.mark.parametrize(
    ("settings", "expected_targets"),
    [
        ({"allow": [STAGING_ONLY]}, ["staging"]),
        ({"allow": [STAGING_ONLY], "otherwise": "escalate"}, ["staging"]),
        ({"allow": [Rule("dep*", when=lambda call: call.input["target"] == "staging")]}, ["staging"]),
        ({"allow": [Rule("deploy", run=True)]}, []),
        ({"deny": [STAGING_ONLY]}, []),
        ({"deny": [STAGING_ONLY], "otherwise": "allow"}, ["production"]),
        ({"extends": [Policy(allow=[STAGING_ONLY])]}, ["staging"]),
    ],
)
async def test_named_tool_runs_only_if_explain_allows(sim, client, router, settings, expected_targets):
    policy = Policy(**settings)
    router.include(policy)
    deployed_targets = []

    @router.tool
    async def deploy(target: str):
        deployed_targets.append(target)
        return "deployed"

    inputs = [{"target": "staging"}, {"target": "production"}]
    await route_calls(sim, client, router, *(build_custom_call("deploy", input=tool_input) for tool_input in inputs))
    assert deployed_targets == expected_targets
    assert [
        tool_input["target"] for tool_input in inputs if policy.explain("deploy", tool_input).verdict == "allow"
    ] == expected_targets


async def test_rules_see_defaults_and_skip_unnamed_tools(sim, client, router):
    router.include(Policy(allow=[STAGING_ONLY, "Bash(ls *)"]))

    @router.tool
    async def deploy(target: str = "staging"):
        return "deployed"

    @router.tool
    async def get_time():
        return "noon"

    @router.tool(name="bash")
    async def run_command(command: str):
        return "ran"

    calls = (
        build_custom_call("deploy"),
        build_custom_call("get_time"),
        build_custom_call("bash", input={"command": "rm -r src"}),
    )
    _, results = await route_calls(sim, client, router, *calls)
    assert [bool(result.get("is_error")) for result in results] == [False, False, True]


async def attach_to_coordinator(client, policy):
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    tools = policy.tool_config([{"type": "custom", "name": "refund", "description": "Refund.", "input_schema": schema}])
    subagent = await client.create_agent(name="security", model="m", tools=tools)
    roster = {"type": "coordinator", "agents": [subagent["id"]]}
    agent = await client.create_agent(name="lead", model="m", tools=tools, multiagent=roster)
    session = await client.create_session(agent["id"], (await client.create_environment(name="box"))["id"])
    async with policy.attach(client, session["id"]):
        pass


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Rule("Write", agent="securty"), "the agents are 'lead', 'security'"),
        (Rule("Bash(ls *)", agent=["lead", "auditor"]), "'auditor'"),
        (Rule("refund", agent="Security"), "'Security'"),
        (Rule("refnud"), "Did you mean 'refund'"),
        (Rule("refund", input={"cent": {"gt": 1}}), "no field 'cent'"),
        (Rule("refund", input={"cents": "5000"}), "has the type integer"),
    ],
)
async def test_attach_rejects_unknown_names(sim, client, rule, message):
    with pytest.raises(PolicyError, match=message):
        await attach_to_coordinator(client, Policy(deny=[rule], otherwise="allow"))


async def test_attach_accepts_known_and_exempt_agents(sim, client):
    rule = Rule("Write", agent=["security", "auditor"])
    await attach_to_coordinator(client, Policy(deny=[rule], otherwise="allow", unenforced=["agent:auditor"]))


def test_when_must_be_a_synchronous_function_of_one_argument():
    async def is_large(call):
        return True

    for predicate in (lambda call, ctx: True, lambda: True, lambda *, call: True, functools.partial(is_large)):
        with pytest.raises(PolicyError, match="one argument"):
            Rule("refund", when=predicate)
