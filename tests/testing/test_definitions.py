"""Request fields take effect or are refused, and a script can do only what its agent's definition allows."""

import pytest

from session_router.testing import Simulator

from .support import (
    SessionClient,
    build_call_script,
    build_delegate_script,
    build_message,
    create_http_client,
    filter_by_type,
    run_in_simulator,
    run_with_virtual_clock,
    say_hello,
    start_session,
)

LOOKUP = {"type": "custom", "name": "lookup", "description": "Look up", "input_schema": {"type": "object"}}
NO_BASH = {"type": "agent_toolset_20260401", "configs": [{"name": "bash", "enabled": False}]}


async def create_session(sim, **fields):
    body = {"agent": fields.get("agent") or sim.agent(say_hello), "environment_id": sim.environment(), **fields}
    return await create_http_client(sim).post("/v1/sessions", json=body)


@run_in_simulator
async def test_agents_with_the_same_name_run_their_own_scripts(sim):
    agent_ids = {text: sim.agent(lambda agent, text=text: agent.say(text)) for text in ("one", "two")}
    for text, agent_id in agent_ids.items():
        session = sim.sessions[(await create_session(sim, agent=agent_id)).json()["id"]]
        (response,) = filter_by_type(
            await SessionClient(sim, session).send_and_collect(build_message()), "agent.message"
        )
        assert response["content"][0]["text"] == text


@run_in_simulator
async def test_create_session_returns_resources_without_tokens(sim):
    resources = [
        {"type": "file", "file_id": "file_1", "mount_path": "/data.csv"},
        {"type": "github_repository", "url": "https://git.invalid/acme/shop", "authorization_token": "secret"},
        {"type": "memory_store", "memory_store_id": "memstore_1"},
    ]
    await create_session(sim)
    response = await create_session(sim, resources=resources)
    mount_paths = [resource["mount_path"] for resource in response.json()["resources"]]
    assert mount_paths == ["/mnt/session/uploads/data.csv", "/workspace/shop", "/mnt/memory/memstore_1"]
    assert "secret" not in response.text
    listing = await create_http_client(sim).get("/v1/sessions", params={"memory_store_id": "memstore_1"})
    assert [session["id"] for session in listing.json()["data"]] == [response.json()["id"]]


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"vault_id": "v"}, "body has no field vault_id"),
        ({"vault_ids": "v"}, "body.vault_ids must be an array"),
        ({"resources": [{"type": "file", "file_id": "f", "path": "/"}]}, "body.resources[0] has no field path"),
        ({"resources": [{"type": "file"}]}, "body.resources[0].file_id is required"),
    ],
)
@run_in_simulator
async def test_invalid_session_fields_return_400(sim, fields, expected_error):
    response = await create_session(sim, **fields)
    assert response.status_code == 400 and expected_error in response.text


@run_in_simulator
async def test_unknown_fields_and_query_parameters_return_400(sim):
    client = start_session(sim)
    responses = [
        await client.post(titel="x"),
        await client.get("/events", type="agent.message"),
        await client.http.get("/v1/sessions", params={"status": "idle"}),
        await client.http.post("/v1/agents", json={"name": "a", "model": "m", "instructions": "x"}),
        await client.http.post("/v1/environments", json={"name": "e", "networking": {}}),
    ]
    assert [response.status_code for response in responses] == [400] * 5
    with pytest.raises(ValueError, match="no field vault_id"):
        sim.session(vault_id="v")


@pytest.mark.parametrize(
    ("script", "definition", "expected_error"),
    [
        (build_call_script("pay"), {"tools": [LOOKUP]}, "'pay'"),
        (build_call_script("bash"), {"tools": [LOOKUP]}, "agent_toolset"),
        (build_call_script("bash"), {"tools": [NO_BASH]}, "enabled"),
        (build_call_script("search", server="docs"), {}, "mcp_toolset"),
        (build_delegate_script(say_hello), {}, "subagents"),
        (
            build_delegate_script(say_hello),
            {"multiagent": {"type": "coordinator", "agents": [{"type": "self"}]}},
            "allows only",
        ),
        (build_delegate_script(build_call_script("pay")), {"multiagent": {"type": "multiagent_20261001"}}, "'pay'"),
        (lambda agent: agent.workflow("audit", lambda run: run.pause(0)), {}, "workflows"),
        (lambda agent: agent.consult("Advice"), {}, "advisor"),
    ],
    ids=["custom", "builtin", "disabled", "mcp", "subagent", "roster", "subagent_tool", "workflow", "advisor"],
)
def test_script_is_restricted_to_its_definition(script, definition, expected_error):
    async def run_script(**options):
        async with Simulator(**options) as sim:
            sim.agent(script, name="*")
            agent = await create_http_client(sim).post("/v1/agents", json={"name": "a", "model": "m", **definition})
            response = await create_session(sim, agent=agent.json()["id"])
            await SessionClient(sim, sim.sessions[response.json()["id"]]).send_and_collect(build_message())

    with pytest.raises(RuntimeError, match=expected_error):
        run_with_virtual_clock(run_script)
    run_with_virtual_clock(lambda: run_script(enforce_definitions=False))


def test_tools_argument_restricts_the_script():
    async def run_script():
        async with Simulator() as sim:
            await start_session(sim, build_call_script("pay"), tools=[LOOKUP]).send_and_collect(build_message())

    with pytest.raises(RuntimeError, match="'pay'"):
        run_with_virtual_clock(run_script)


def test_call_that_is_never_awaited_is_an_error():
    async def call_without_await(agent):
        agent.call("lookup")

    async def run_script():
        async with Simulator() as sim:
            await start_session(sim, call_without_await).send_and_collect(build_message())

    with pytest.raises(RuntimeError, match="never awaited"):
        run_with_virtual_clock(run_script)
