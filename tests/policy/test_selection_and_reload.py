"""Policies that depend on the session, or change while it runs."""

from dataclasses import dataclass

import anyio
import pytest

from session_handlers import Policy, PolicyError, PolicySelector
from session_router import Allow, Router
from session_router.testing import Says

from ..conversation.conftest import create_conversation  # noqa: F401
from ..conversation.support import WORK_REPLY
from ..session.support import build_builtin_call, build_custom_call, register_work_tool

pytestmark = pytest.mark.anyio

TOOLSET = {"type": "agent_toolset_20260401"}
POLICIES = {"open": Policy(otherwise="allow"), "strict": Policy(otherwise="allow", deny=["Bash(rm *)", "work"])}


@dataclass
class Invoice:
    cents: int


def select_by_tenant(ctx):
    return POLICIES[ctx.session.metadata["tenant"]]


async def select_by_tenant_async(ctx):
    await anyio.sleep(0.1)
    return ctx.get(dict)[ctx.session.metadata["tenant"]]


async def reply(agent):
    await agent.say("Done.")


def record_errors(router):
    errors = []

    @router.on_error
    async def record_error(error, ctx):
        errors.append(error)

    return errors


def list_results(sim_session):
    return [event["result"] for event in sim_session.received if "result" in event]


@pytest.fixture
def policy_file(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('otherwise = "allow"')
    return path


@pytest.mark.parametrize("select", [select_by_tenant, select_by_tenant_async])
async def test_each_session_gets_its_policy_and_an_unknown_tenant_is_denied(sim, client, router, select):
    router.include(PolicySelector(select))
    errors = record_errors(router)
    results = []
    for tenant in "open", "strict", "unknown":
        sim_session = sim.session(tools=Policy().tool_config(), metadata={"tenant": tenant})
        async with router.attach(client, sim_session.id, provide=[POLICIES]):
            sim_session.emit(build_builtin_call(input={"command": "rm a"}))
            await anyio.sleep(1)
        results += list_results(sim_session)
    assert results == ["allow", "deny", "deny"]
    assert [type(error) for error in errors] == [KeyError]


@pytest.mark.parametrize("kind", ["none", "router", "policy with handlers"])
async def test_other_return_value_denies_a_tool_that_does_not_ask(sim, client, router, kind):
    policy = Policy(otherwise="allow")
    policy.include(Router())
    router.include(PolicySelector(lambda ctx: {"none": None, "router": Router()}.get(kind, policy)))
    tool_runs = register_work_tool(router)
    sim_session = sim.session(tools=router.tool_definitions())
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_custom_call())
        await anyio.sleep(1)
    assert not tool_runs
    assert sim_session.received[0]["is_error"]


@pytest.mark.parametrize(("tenant", "message"), [("strict", "cannot be enforced"), ("unknown", "Selector failed")])
async def test_selected_policy_must_be_enforceable(sim, client, tenant, message):
    sim_session = sim.session(tools=[TOOLSET], metadata={"tenant": tenant})
    with pytest.raises(PolicyError, match=message):
        async with PolicySelector(select_by_tenant).attach(client, sim_session.id):
            pass


async def test_subagents_policy_must_be_enforceable(sim, client):
    subagent = await client.create_agent(name="strict", model="claude-sonnet-5", tools=[TOOLSET])
    sim_session = sim.session(name="open", tools=[], multiagent={"type": "coordinator", "agents": [subagent["id"]]})
    with pytest.raises(PolicyError, match="for the agent 'strict'"):
        async with PolicySelector(lambda ctx: POLICIES[ctx.thread.agent_name]).attach(client, sim_session.id):
            pass


async def test_new_session_gets_the_permissions_of_its_policy(sim, client):
    selector = PolicySelector(select_by_tenant_async)
    options = {"agent": sim.agent(reply, tools=[TOOLSET]), "environment_id": sim.environment()}
    asking_counts = []
    for tenant in "open", "strict", "unknown":
        async with selector.start_session(
            client, metadata={"tenant": tenant}, provide=[POLICIES], **options
        ) as session:
            asking_counts.append(str(session.agent["tools"]).count("always_ask"))
    assert asking_counts == [0, 1, 8]


async def test_selector_decides_in_conversations(sim, router, create_conversation):  # noqa: F811
    router.include(PolicySelector(lambda ctx: ctx.get(Policy)))
    tool_runs = register_work_tool(router)
    run_counts = []
    for tenant in "strict", "open":
        sim.messages.reply(WORK_REPLY, Says("Done"))
        await create_conversation(provide=[POLICIES[tenant]]).send("Go")
        run_counts.append(len(tool_runs))
    assert run_counts == [0, 1]


def test_reload_reads_every_file_and_updates_extending_policies(tmp_path, policy_file, monkeypatch):
    settings_file = tmp_path / "settings.json"
    settings_file.write_text("{}")
    (tmp_path / "base.toml").write_text('extends = ["settings.json"]')
    policy_file.write_text('extends = ["base.toml"]\notherwise = "allow"')
    monkeypatch.chdir(tmp_path)
    base = Policy.load("policy.toml")
    policies = [base, Policy(extends=[base], deny=iter(["a"])), Policy.from_claude_settings("settings.json")]
    policies.append(Policy(extends=[base], allow=["Bash"]))
    monkeypatch.chdir("/")
    settings_file.write_text('{"deny": ["Bash(ls *)"]}')
    policies[1].reload()
    policies[2].reload()
    assert {policy.explain("bash", {"command": "ls"}).verdict for policy in policies} == {"deny"}
    assert policies[1].explain("a", {}).rule == "a"


@pytest.mark.parametrize("content", ["", "deny = [", 'deny = ["Bash(ls"]', 'deny = ["refund"]'])
def test_failed_reload_changes_no_policy(policy_file, content):
    base = Policy.load(policy_file)
    policy = Policy(extends=[base], otherwise="allow", examples={"allow": ["refund"]})
    policy_file.write_text(content)
    with pytest.raises(PolicyError):
        base.reload()
    assert base.explain("refund", {}).verdict == policy.explain("refund", {}).verdict == "allow"


@pytest.mark.parametrize("is_selected", [False, True])
async def test_unenforceable_reloaded_rule_is_reported_and_stops_messages(
    sim, client, router, policy_file, is_selected
):
    policy = Policy.load(policy_file)
    router.include(PolicySelector(lambda ctx: policy) if is_selected else policy)
    errors = record_errors(router)
    sim_session = sim.session(tools=[TOOLSET])
    async with router.attach(client, sim_session.id) as session:
        policy_file.write_text('otherwise = "allow"\ndeny = ["Bash(rm *)"]')
        policy.reload()
        sim_session.emit(build_builtin_call(evaluated_permission="allow"))
        await anyio.sleep(1)
        assert [type(error) for error in errors] == [PolicyError]
        with pytest.raises(PolicyError, match="cannot be enforced"):
            await session.send("Go")
        assert not sim_session.received
        policy_file.write_text('otherwise = "allow"')
        policy.reload()
        await session.send("Go")


async def test_pending_and_queued_calls_are_checked_against_new_deny_rules(sim, client, router, policy_file):
    policy_file.write_text('otherwise = "escalate"\nallow = ["work"]')
    policy = Policy.load(policy_file)
    router.include(policy)
    tool_runs = register_work_tool(router, seconds=5)

    @router.escalation
    async def allow_after_delay(call, escalate, ctx):
        await anyio.sleep(5)
        return Allow(by="ana")

    sim_session = sim.session(tools=[*policy.tool_config(), *router.tool_definitions()])
    async with router.attach(client, sim_session.id):
        for call in build_builtin_call(input={"command": "make"}), *[build_custom_call(permission="ask")] * 2:
            sim_session.emit(dict(call))
        await anyio.sleep(1)
        policy_file.write_text('otherwise = "escalate"\ndeny = ["work", "Bash(make)"]')
        policy.reload()
        await anyio.sleep(20)
    assert list_results(sim_session) == ["allow", "allow", "deny"]
    assert len(tool_runs) == 1


@pytest.mark.parametrize("is_selected", [False, True])
@pytest.mark.parametrize(
    "rules",
    [
        'deny = [{pattern = "submit_output", input = {cents = {gt = 10}}}]',
        'escalate = [{pattern = "submit_output", input = {cents = {gt = 10}}}]',
        'allow = [{pattern = "submit_output", input = {cents = {le = 10}}}]',
    ],
)
async def test_reloaded_rule_decides_the_output_as_explained(sim, client, policy_file, is_selected, rules):
    policy = Policy.load(policy_file)
    router = Router(output_type=Invoice)

    async def select_after_delay(ctx):
        await anyio.sleep(1)
        return policy

    router.include(PolicySelector(select_after_delay) if is_selected else policy)

    async def submit_invoices(agent):
        await agent.think(1)
        policy_file.write_text(rules)
        policy.reload()
        for cents in 11, 10, 11:
            await agent.call("submit_output", {"cents": cents})

    sim_session = sim.session(submit_invoices, tools=router.tool_definitions())
    async with router.attach(client, sim_session.id) as session:
        assert (await session.run("Go")).output == Invoice(10)
    assert [bool(call.result.get("is_error")) for call in sim_session.calls.values()] == [True, False, True]
    assert policy.explain("submit_output", {"cents": 11}).verdict != "allow"
    assert policy.explain("submit_output", {"cents": 10}).verdict == "allow"


async def test_output_rule_of_one_tenant_does_not_affect_another(sim, client):
    policies = {"strict": Policy(deny=["submit_output"]), "wildcard": Policy(deny=["custom:*"])}
    router = Router(output_type=Invoice)
    router.include(PolicySelector(lambda ctx: policies[ctx.session.metadata["tenant"]]))

    async def submit_invoice(agent):
        await agent.call("submit_output", {"cents": 1})

    outcome_types = []
    for tenant in "wildcard", "strict", "wildcard":
        sim_session = sim.session(submit_invoice, tools=router.tool_definitions(), metadata={"tenant": tenant})
        async with router.attach(client, sim_session.id) as session:
            outcome_types.append(type(await session.run("Go")).__name__)
    assert outcome_types == ["Done", "Unsatisfied", "Done"]
    assert [policy.explain("submit_output", {}).verdict for policy in policies.values()] == ["deny", "allow"]


async def test_error_handler_can_interrupt_a_turn_that_evades_a_reloaded_rule(sim, client, router, policy_file):
    policy = Policy.load(policy_file)
    router.include(policy)

    @router.on_error
    async def interrupt_turn(error, ctx):
        await ctx.session.interrupt()

    async def remove_files(agent):
        policy_file.write_text('otherwise = "allow"\ndeny = ["Bash(rm *)"]')
        policy.reload()
        await agent.say("Starting.")
        await agent.think(5)
        await agent.call("bash", {"command": "rm a"})

    sim_session = sim.session(remove_files, tools=[TOOLSET])
    async with router.attach(client, sim_session.id) as session:
        assert type(await session.run("Go")).__name__ == "Interrupted"
    assert not sim_session.calls
