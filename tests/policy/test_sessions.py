"""A policy on a session: its answers, and the agent configurations that it rejects."""

import anyio
import pytest
import structlog

from session_handlers import Policy, PolicyError, Rule
from session_router import Allow

from ..session.support import allow_all_calls, build_builtin_call, build_custom_call, cross_post, register_work_tool
from .support import route_calls

pytestmark = pytest.mark.anyio


def build_bash_call(command):
    return build_builtin_call(input={"command": command})


def build_mcp_call(server, name, **input):
    return build_builtin_call(name, type="agent.mcp_tool_use", mcp_server_name=server, input=input)


def build_toolset(default=None, server=None, **configs):
    kind = {"type": "mcp_toolset", "mcp_server_name": server} if server else {"type": "agent_toolset_20260401"}
    tool_configs = [{"name": name, "permission_policy": {"type": policy}} for name, policy in configs.items()]
    return (
        kind
        | {"configs": tool_configs}
        | ({"default_config": {"permission_policy": {"type": default}}} if default else {})
    )


async def test_answers_name_the_deciding_rule_and_logs_omit_input(sim, client, router):
    router.include(Policy(allow=["Bash(ls *)"], escalate=["mcp__git"], deny=["Bash(sudo *)"], escalation_timeout=7))
    deciders = []
    escalations = []

    @router.on_answer
    async def record_decider(answered, ctx):
        if answered.delivered is None:
            deciders.append(answered.by)

    @router.escalation
    async def approve_escalation(call, escalate, ctx):
        escalations.append((escalate.by, escalate.timeout))
        return Allow(by="Ada")

    with structlog.testing.capture_logs() as logs:
        calls = (
            build_bash_call("ls"),
            build_bash_call("sudo hunter2"),
            build_bash_call("rm hunter2"),
            build_mcp_call("git", "merge"),
        )
        results, sent = await route_calls(sim, client, router, *calls)
    assert results == ["allow", "deny", "deny", "allow"]
    assert deciders == ["Bash(ls *)", "Bash(sudo *)", "otherwise", "Ada"]
    assert escalations == [("mcp__git", 7)]
    assert "Bash(ls *)" in sent[2]["deny_message"]
    assert "hunter2" not in str(logs)


async def test_allow_rule_does_not_match_a_tool_of_another_kind(sim, client):
    policy = Policy(allow=["Bash(ls)", "WebSearch", "mcp__git__*"])
    calls = (
        build_mcp_call("x", "bash", command="ls"),
        build_custom_call("bash", "ask", input={"command": "ls"}),
        build_custom_call("web_search", "ask"),
    )
    results, _ = await route_calls(
        sim, client, policy, *calls, build_custom_call("mcp__git__a", "ask"), build_mcp_call("git__other", "a")
    )
    assert results == ["deny"] * 5


async def test_unrecognized_builtin_tool_matches_deny_rules_only(sim, client):
    calls = build_builtin_call("code_execution"), build_builtin_call("browser")
    deny_policy = Policy(deny=["code_execution", "custom:*"], otherwise="allow")
    assert (await route_calls(sim, client, deny_policy, *calls))[0] == ["deny", "allow"]
    assert (await route_calls(sim, client, Policy(allow=["code_execution"]), *calls))[0] == ["deny", "deny"]


async def test_other_approver_overrides_otherwise_but_not_a_deny_rule(sim, client, router):
    router.include(Policy(deny=["Bash(sudo *)"]))
    allow_all_calls(router)
    results, _ = await route_calls(
        sim,
        client,
        router,
        build_bash_call("ls"),
        build_bash_call("sudo ls"),
        build_bash_call("$X"),
        build_bash_call("ls " * 5000),
    )
    assert results == ["allow", "deny", "deny", "deny"]


async def test_deny_rules_apply_to_custom_calls_that_need_no_confirmation(sim, client, router):
    router.include(Policy(deny=[Rule("work", input={"n": 1}), "Bash(sudo *)"], otherwise="allow"))
    starts = register_work_tool(router)

    @router.tool(name="bash")
    async def run_command(command: str):
        return "ran"

    calls = (
        build_custom_call(input={"n": 1}),
        build_custom_call(),
        *(build_custom_call("bash", input={"command": command}) for command in ("sudo x", "x")),
    )
    _, sent = await route_calls(sim, client, router, *calls)
    assert [bool(result.get("is_error")) for result in sent] == [True, False, True, False]
    assert len(starts) == 1


async def test_exception_in_when_denies_the_call(sim, client):
    policy = Policy(deny=[Rule("Bash", when=lambda call: call.input["missing"])], otherwise="allow")
    assert (await route_calls(sim, client, policy, build_bash_call("ls")))[0] == ["deny"]


async def test_rules_are_scoped_by_the_calling_thread(sim, client):
    policy = Policy(deny=[Rule("Bash(rm *)", agent="reviewer"), Rule("Bash(mv *)", run=True)], otherwise="allow")

    async def run_commands(agent):
        results = [await agent.call("bash", {"command": command}, permission="ask") for command in ("rm a", "mv a b")]
        allowed_flags.append([result.allowed for result in results])

    async def run_workflow(run):
        await run.agents(run_commands, "Go")

    async def run_primary(agent):
        await run_commands(agent)
        await agent.delegate("reviewer", run_commands, "Go")
        await agent.workflow("audit", run_workflow)

    allowed_flags = []
    async with policy.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert allowed_flags[:3] == [[True, True], [False, True], [True, False]]


async def test_unknown_thread_matches_scoped_deny_rules_but_not_scoped_allow_rules(sim, client):
    policy = Policy(allow=["Bash(rm *)", Rule("Bash(ls)", run=False)], deny=[Rule("Bash(rm *)", agent="reviewer")])
    calls = (build_bash_call(command) | {"session_thread_id": "sthr_unknown"} for command in ("rm a", "ls"))
    assert (await route_calls(sim, client, policy, *calls))[0] == ["deny", "deny"]


ALLOW_BY_DEFAULT = {"otherwise": "allow"}


@pytest.mark.parametrize(
    ("settings", "tools", "unenforced_tools"),
    [
        ({"allow": ["Read", "Glob", "Grep", "WebSearch", "Edit(a)"]}, build_toolset(), "bash, edit, web_fetch, write"),
        ({"deny": ["Read(.env)"], **ALLOW_BY_DEFAULT}, build_toolset(), "bash, edit, glob, grep, read"),
        ({"escalate": ["Write(a)"], **ALLOW_BY_DEFAULT}, build_toolset(bash="always_ask"), "edit, write"),
        ({"deny": ["Bash(rm *)"], **ALLOW_BY_DEFAULT}, build_toolset("auto"), "bash"),
        ({"deny": ["Bash(rm *)"], "unenforced": ["auto"], **ALLOW_BY_DEFAULT}, build_toolset("auto"), None),
        ({"deny": ["Bash(rm *)"], "unenforced": ["auto"], **ALLOW_BY_DEFAULT}, build_toolset(), "bash"),
        ({"deny": ["Bash", "WebFetch"], "unenforced": ["WebFetch"], **ALLOW_BY_DEFAULT}, build_toolset(), "bash"),
        ({"deny": [Rule("Bash", agent="other")], **ALLOW_BY_DEFAULT}, build_toolset(), None),
        ({"allow": [Rule("Bash", run=True)]}, build_toolset("always_ask", bash="always_allow"), "bash"),
        ({}, build_toolset() | {"default_config": {"enabled": False}}, None),
        ({}, build_toolset(server="git"), None),
        ({"allow": ["mcp__git__get"]}, build_toolset("always_allow", "git"), "mcp__git__*"),
        ({"allow": ["mcp__git"], "deny": ["mcp__git__merge"]}, build_toolset("always_allow", "git"), "mcp__git__merge"),
        ({"deny": ["mcp__*__delete_*"], **ALLOW_BY_DEFAULT}, build_toolset("always_allow", "git"), "mcp__git__*"),
        (
            {"deny": ["mcp__git__merge"], **ALLOW_BY_DEFAULT},
            build_toolset("always_allow", "git", merge="always_ask"),
            None,
        ),
    ],
)
async def test_attach_rejects_unenforced_tools_until_tool_config_is_applied(
    sim, client, settings, tools, unenforced_tools
):
    policy = Policy(**settings)
    tools = [tools]
    if unenforced_tools:
        with pytest.raises(PolicyError) as exc_info:
            async with policy.attach(client, sim.session(tools=tools).id):
                pytest.fail("attached")
        assert f"may run {unenforced_tools} for" in str(exc_info.value)
    configured = policy.tool_config(tools, agent="lead")
    assert (configured == tools) == (unenforced_tools is None)
    async with policy.attach(client, sim.session(tools=configured).id):
        pass


@pytest.mark.parametrize("roster_key", ["agents", "subagents", "workflows"])
async def test_unenforceable_agent_update_blocks_send_but_not_routing(sim, client, roster_key):
    policy = Policy(allow=["Bash(ls)"])
    sim_session = sim.session(tools=policy.tool_config())
    roster = [{"type": "advisor", "model": "m"}, {"name": "coder", "tools": [build_toolset()]}]
    multiagent = {"agents": roster} if roster_key == "agents" else {roster_key: {"predefined_agents": roster[1:]}}
    async with policy.attach(client, sim_session.id) as session:
        sim_session.emit({"type": "session.updated", "agent": session.agent | {"multiagent": multiagent}})
        cross_post(sim_session, sim_session.add_thread("coder"), build_bash_call("ls"))
        await anyio.sleep(1)
        with pytest.raises(PolicyError, match="for the agent 'coder'"):
            await session.send("More")
    assert [sent["result"] for sent in sim_session.received] == ["allow"]


async def test_agent_scoped_rule_is_enforced_for_inline_agents(sim, client):
    policy = Policy(deny=[Rule("Bash", agent="reviewer")], otherwise="allow", unenforced=["agent:reviewer"])

    async def attach_with_tools(tools, **rosters):
        multiagent = {"type": "multiagent_20261001", **rosters}
        agent = await client.create_agent(name="lead", model="m", tools=tools, multiagent=multiagent)
        session = await client.create_session(agent["id"], (await client.create_environment(name="box"))["id"])
        async with policy.attach(client, session["id"]):
            pass

    with pytest.raises(PolicyError, match="bash for agents that 'lead' defines inline"):
        await attach_with_tools([build_toolset()])
    await attach_with_tools(policy.tool_config())
    await attach_with_tools([build_toolset()], subagents={"type": "disabled"}, workflows={"type": "disabled"})


REFUND_TOOL = {
    "type": "custom",
    "name": "refund",
    "description": "Refund an order.",
    "input_schema": {"type": "object"},
}


def list_warned_rules(logs):
    return [log["rules"] for log in logs if "check their spelling" in log["event"]]


async def test_unmatched_rules_log_one_warning_across_sessions(sim, client):
    valid_patterns = [
        "refund",
        "ref*",
        "mcp__git",
        "mcp__g*__merge",
        "mcp__a__b__c",
        "code_execution",
        "WebSearch",
        "custom:*",
    ]
    policy = Policy(
        deny=[*valid_patterns, "refnud", "Bsh", Rule("deploy", agent="another")],
        escalate=["mcp__gti__merge", "mcp__gi", "db_*", "mcp__*__delete"],
        allow=["lookup"],
    )
    tools = [
        REFUND_TOOL,
        build_toolset("always_ask", code_execution="always_ask"),
        build_toolset(server="git"),
        build_toolset(server="a__b"),
    ]
    with structlog.testing.capture_logs() as logs:
        for _ in range(2):
            sim_session = sim.session()
            sim_session.fields["agent"]["tools"] = tools  # a request cannot name a built-in tool that is not in the SDK
            async with policy.attach(client, sim_session.id):
                pass
    assert list_warned_rules(logs) == [["Bsh", "db_*", "mcp__gi", "mcp__gti__merge", "refnud"]]


async def test_rule_for_a_subagent_tool_logs_no_warning(client):
    servers = [{"type": "url", "name": "git", "url": "https://git.invalid/mcp"}]
    tools = [REFUND_TOOL, build_toolset(server="git")]
    subagent = await client.create_agent(name="clerk", model="m", tools=tools, mcp_servers=servers)
    multiagent = {"type": "coordinator", "agents": [subagent["id"]]}
    coordinator = await client.create_agent(name="lead", model="m", multiagent=multiagent)
    session = await client.create_session(coordinator["id"], (await client.create_environment(name="box"))["id"])
    with structlog.testing.capture_logs() as logs:
        async with Policy(deny=["refund", "mcp__git", Rule("refnud", agent="clerk")]).attach(client, session["id"]):
            pass
    assert list_warned_rules(logs) == [["refnud"]]
