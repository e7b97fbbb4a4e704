"""An assertion that fails in a handler fails the test."""

import contextlib
import os
import subprocess
import sys

import anyio
import pytest

from session_router import Allow, Router, events
from session_router.testing import Says, Simulator

from ..clocks import virtual_time  # noqa: F401

pytestmark = pytest.mark.anyio


def fail_assertion():
    raise AssertionError("from the handler")


def fail_with_pytest():
    pytest.fail("from the handler")


def fail_in_group():
    raise ExceptionGroup("tasks", [ValueError(), AssertionError("from the handler")])


def build_router(handler_kind, fail):
    router = Router()

    def run_handler(kind):
        if kind == handler_kind:
            fail()

    @router.on(events.AgentMessage)
    async def observe_message(event, ctx):
        run_handler("observer")
        if handler_kind == "on_error":
            raise ValueError

    @router.tool
    async def lookup() -> str:
        """Look up."""
        run_handler("tool")
        return "42"

    @router.approver(gate=True, when=lambda call, ctx: run_handler("filter") or True)
    async def approve_call(call, ctx):
        run_handler("approver")
        return Allow()

    @router.on_answer
    async def record_answer(answered, ctx):
        run_handler("on_answer")

    @router.on_finish
    async def record_outcome(outcome, ctx):
        run_handler("on_finish")

    @router.on_error
    async def log_error(error, ctx):
        run_handler("on_error")

    return router


async def call_lookup(agent):
    await agent.call("lookup")
    await agent.say("Done")


async def run_session(sim, router):
    async with sim.client() as client, router.attach(client, sim.session(call_lookup).id) as session:
        await session.run("Go")
        await anyio.sleep(1)


@pytest.mark.parametrize("kind", ["observer", "tool", "approver", "filter", "on_answer", "on_finish", "on_error"])
@pytest.mark.parametrize("fail", [fail_assertion, fail_with_pytest])
async def test_failed_assertion_is_raised_from_the_block(kind, fail):
    with pytest.raises((AssertionError, pytest.fail.Exception), match="from the handler"):
        async with Simulator() as sim:
            await run_session(sim, build_router(kind, fail))


@pytest.mark.parametrize("kind", ["tool", "approver"])
async def test_failed_assertion_in_a_conversation_is_raised(kind):
    with pytest.raises(AssertionError, match="from the handler"):
        async with Simulator() as sim, sim.client() as client:
            sim.messages.reply(Says(Says.call("lookup", {})))
            router = build_router(kind, fail_assertion)
            await router.conversation(client, model="claude-sonnet-5", max_tokens=100).send("Go")


async def test_failed_assertion_is_raised_at_exit_without_fail_fast():
    is_finished = False
    with pytest.raises(AssertionError, match="from the handler"):
        async with Simulator(fail_fast=False) as sim:
            await run_session(sim, build_router("observer", fail_in_group))
            is_finished = True
    assert is_finished


async def test_expected_assertions_are_collected_and_required():
    async with Simulator() as sim:
        with sim.expect_failed_assertions() as failures:
            await run_session(sim, build_router("tool", fail_assertion))
        assert [str(failure) for failure in failures] == ["from the handler"]
        with pytest.raises(AssertionError, match="No assertion failed"), sim.expect_failed_assertions():
            await run_session(sim, build_router(None, fail_assertion))


async def test_other_exceptions_are_only_recorded():
    async with Simulator() as sim:
        await run_session(sim, build_router("tool", lambda: 1 / 0))
    assert [type(error) for error in sim.handler_errors] == [ZeroDivisionError]


async def test_failed_assertion_in_the_model_is_raised_although_the_client_catches_it():
    with pytest.raises(AssertionError, match="from the handler"):
        async with Simulator(fail_fast=False) as sim, sim.client() as client:
            sim.messages.model = lambda prompt: fail_assertion()
            with contextlib.suppress(Exception):
                await Router().conversation(client, model="claude-sonnet-5", max_tokens=100).send("Go")


FIXTURE_TEST = """
import pytest
from session_router import Router

@pytest.mark.anyio
async def test_observer(simulator):
    router = Router()

    @router.on_finish
    async def check_outcome(outcome, ctx):
        assert outcome.text == "another text"

    session_id = simulator.session(lambda agent: agent.say("Hello")).id
    async with simulator.client() as client, router.attach(client, session_id) as session:
        await session.run("Go")
"""


@pytest.mark.slow
def test_fixture_raises_a_failed_assertion(tmp_path):
    (tmp_path / "test_user.py").write_text(FIXTURE_TEST)
    plugins = ["-p", "anyio.pytest_plugin", "-p", "session_router.testing.plugin"]
    command = [sys.executable, "-m", "pytest", *plugins, f"--basetemp={tmp_path / 'temp'}"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 passed, 2 errors" in report and "another text" in report, report
