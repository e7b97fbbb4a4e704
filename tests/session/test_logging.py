"""The destination of logs, and that they contain no credentials, message text or tool input."""

import logging

import pytest
import structlog

from session_router import Allow, ToolError, events

pytestmark = pytest.mark.anyio

SECRET = "hunter2"


@pytest.fixture
def run_failing_turn(sim, router):
    """Run a turn in which each kind of handler raises an exception that contains `SECRET`."""

    @router.on(events.AgentMessage, events.UserMessage)
    async def fail_observer(event, ctx):
        raise ValueError(event.text)

    @router.approver(tool="bash")
    async def fail_approver(call, ctx):
        raise ValueError(call.input)

    @router.tool
    async def work(password: str):
        raise ValueError(password)

    @router.on_error
    async def fail_error_handler(error, ctx):
        raise ToolError(str(error))

    async def run_primary(agent):
        sim.faults.fail("GET *", 500, times=3)
        sim.faults.cut_streams("error")
        await agent.say(SECRET)
        await agent.call("bash", {"command": SECRET}, permission="ask")
        await agent.call("work", {"password": SECRET}, permission="allow")
        await agent.call("work", {SECRET: 1}, permission="allow")
        await agent.call("external", {"password": SECRET}, permission="allow")

    async def run_turn():
        async with sim.client(api_key=SECRET) as client, router.attach(client, sim.session(run_primary).id) as session:
            await session.run(SECRET)
        return session.id

    return run_turn


async def test_logs_go_to_the_standard_logger_when_structlog_is_not_configured(run_failing_turn, caplog, capsys):
    caplog.set_level(logging.DEBUG, "session_router")
    session_id = await run_failing_turn()
    lines = [record.getMessage() for record in caplog.records if record.name == "session_router"]
    for expected in "observer failed", "approver failed", "tool failed", "error handler failed", "no tool":
        assert any(expected in line for line in lines)
    assert all(session_id in line and SECRET not in line for line in lines)
    assert capsys.readouterr().out == ""
    assert not structlog.is_configured()


async def test_standard_logger_level_is_respected(run_failing_turn, caplog):
    caplog.set_level(logging.ERROR, "session_router")
    caplog.handler.setLevel(logging.DEBUG)
    await run_failing_turn()
    assert {record.levelname for record in caplog.records} == {"ERROR"}


async def test_structlog_configuration_is_used_even_if_set_after_import(run_failing_turn, caplog):
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    session_id = await run_failing_turn()
    failure = next(line for line in capture.entries if line["event"] == "an observer failed")
    assert (failure["session"], failure["error"], failure["log_level"]) == (session_id, "ValueError", "error")
    assert failure["frames"][-1].endswith("in fail_observer")
    assert SECRET not in repr(capture.entries)
    assert not any("exc_info" in line for line in capture.entries)  # Renderers would print local variables.
    assert not caplog.records


async def test_handler_misuse_is_logged_with_its_fix(sim, client, router, caplog):
    @router.on(events.UserMessage)
    async def wait_in_handler(event, ctx):
        await ctx.session.wait()

    @router.approver
    async def return_class_instead_of_instance(call, ctx):
        return Allow

    async def run_primary(agent):
        await agent.call("bash", {}, permission="ask")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert "Use send() here" in caplog.text
    assert "Return Allow()" in caplog.text


async def test_successful_turn_logs_nothing(sim, client, router, caplog):
    caplog.set_level(logging.DEBUG, "session_router")

    async def run_primary(agent):
        await agent.say("Fine")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert not caplog.records
