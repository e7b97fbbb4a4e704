"""`Router(output_type=...)` in an attach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import anyio
import attrs
import pydantic
import pytest

from session_handlers import Policy, Rule
from session_router import Context, Deny, Done, Failed, Interrupted, Router, Store, Unsatisfied, WiringError

from ..service.support import collect_outcomes
from .output_support import TOOL, Report, count_reminders, omit_output, submit_report, submit_when_reminded
from .support import RUNNING, build_idle_event, build_user_message, record_errors

pytestmark = pytest.mark.anyio


@attrs.frozen
class Rejection:
    reason: str


class Totals(TypedDict):
    cents: int


class Order(pydantic.BaseModel):
    cents: Annotated[int, pydantic.Field(le=5000)]


@dataclass
class Tree:
    children: list[Tree]


@pytest.fixture
def router():
    return Router(output_type=Report)


@pytest.fixture
def run_script(sim, client):
    async def run_in_new_session(router, script, **options):
        sim_session = sim.session(script, tools=router.tool_definitions(), **options)
        async with router.attach(client, sim_session.id) as session:
            return await session.run("Go", timeout=600), sim_session

    return run_in_new_session


@pytest.mark.parametrize(
    ("output_type", "input", "expected"),
    [
        (Report, {"title": "Q3"}, Report("Q3")),
        (Rejection, {"reason": "Late"}, Rejection("Late")),
        (Totals, {"cents": 5}, {"cents": 5}),
        (Order, {"cents": 5}, Order(cents=5)),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
        (list[Report], {"output": [{"title": "Q3"}]}, [Report("Q3")]),
        (dict[str, int], {"output": {"a": 1}}, {"a": 1}),
        (Literal["yes", "no"], {"output": "no"}, "no"),
        (bool, {"output": False}, False),
        (Report | None, {"output": None}, None),
        (Report | Rejection, {"output": {"reason": "Late"}}, Rejection("Late")),
        (Order | Report | int, {"output": {"cents": 5}}, Order(cents=5)),
    ],
)
async def test_output_has_its_type(run_script, output_type, input, expected):
    router = Router(output_type=output_type)

    async def script(agent):
        await agent.call(TOOL, input)

    outcome, _ = await run_script(router, script)
    assert isinstance(outcome, Done)
    assert outcome.output == expected
    [definition] = router.tool_definitions()
    assert definition["input_schema"]["type"] == "object"
    assert input.keys() <= definition["input_schema"]["properties"].keys()
    assert ("$ref" in str(definition)) == ("$defs" in definition["input_schema"])


async def test_invalid_input_is_an_error_result_and_the_last_valid_output_counts(router, run_script):
    results = []

    async def script(agent):
        await agent.call(TOOL, {"title": "First"})
        await agent.call(TOOL, {"title": "Second"})
        results.append(await agent.call(TOOL, {"title": "Third", "score": "9"}))

    outcome, _ = await run_script(router, script)
    assert outcome.output == Report("Second")
    assert results[0].is_error
    assert "`$.score`" in results[0].text


async def test_reminder_continues_the_turn(router, run_script):
    outcomes = collect_outcomes(router)
    outcome, sim_session = await run_script(router, submit_when_reminded)
    assert (outcome.output, outcome.text, count_reminders(sim_session)) == (Report("Reminded"), "Prose", 1)
    assert outcomes == [outcome]


async def test_each_request_gets_two_reminders_and_no_earlier_output(sim, client, router):
    outcomes = collect_outcomes(router)

    async def script(agent):
        await (submit_report if agent.message == "First" else omit_output)(agent)

    sim_session = sim.session(script, tools=router.tool_definitions())
    async with router.attach(client, sim_session.id) as session:
        await session.run("First")
        await session.run("Second")
        outcome = await session.run("Third")
    assert [type(item) for item in outcomes] == [Done, Unsatisfied, Unsatisfied]
    assert (outcome.result, outcome.output, len(outcome.messages)) == ("no_output", None, 3)
    async with router.attach(client, sim_session.id) as session:
        assert await session.wait() == outcome
    assert count_reminders(sim_session) == 4


async def test_subagent_cannot_submit_the_output(router, run_script):
    results = []

    async def submit_as_child(agent):
        results.append(await agent.call(TOOL, {"title": "Child"}))

    async def script(agent):
        await agent.delegate("lead", submit_as_child)

    outcome, _ = await run_script(router, script, multiagent={"type": "coordinator", "agents": [{"type": "self"}]})
    assert isinstance(outcome, Unsatisfied)
    assert all(result.is_error and "primary agent" in result.text for result in results)


async def test_output_from_before_a_joined_message_does_not_count(sim, client, router):
    async def script(agent):
        if agent.message == "First":
            await agent.call(TOOL, {"title": "Stale"})
            await agent.think(5)
        else:
            await submit_when_reminded(agent)

    sim_session = sim.session(script, tools=router.tool_definitions())
    async with router.attach(client, sim_session.id) as session:
        await session.send("First")
        await anyio.sleep(1)
        assert (await session.run("Second")).output == Report("Reminded")


async def test_output_survives_a_second_attach_with_another_store(sim, client, router, run_script):
    _, sim_session = await run_script(router, submit_report)
    async with Store(":memory:") as store, router.attach(client, sim_session.id, store=store) as session:
        outcome = await session.wait()
    assert (outcome.output, [message.text for message in outcome.messages]) == (Report("Go"), ["Submitted"])


async def test_turn_from_before_the_attach_is_reminded_only_when_awaited(sim, client, router):
    sim_session = sim.session(submit_when_reminded, tools=router.tool_definitions())
    for event in (build_user_message("Go"), RUNNING, build_idle_event()):
        sim_session.emit(event)
    async with router.attach(client, sim_session.id) as session:
        await anyio.sleep(100)
        assert count_reminders(sim_session) == 0
        assert (await session.wait(60)).output == Report("Reminded")


async def test_two_attaches_with_one_store_send_each_reminder_once(sim, client, router):
    sim_session = sim.session(omit_output, tools=router.tool_definitions())
    async with (
        Store(":memory:") as store,
        router.attach(client, sim_session.id, store=store) as first,
        router.attach(client, sim_session.id, store=store) as second,
    ):
        assert isinstance(await first.run("Go", timeout=600), Unsatisfied)
        assert isinstance(await second.wait(600), Unsatisfied)
    assert count_reminders(sim_session) == 2


async def test_failed_or_interrupted_turn_has_no_output_and_no_reminder(sim, client, router):
    async def script(agent):
        await agent.call(TOOL, {"title": "Early"})
        await (agent.fail() if agent.message == "Fail" else agent.think(100))

    sim_session = sim.session(script, tools=router.tool_definitions())
    async with router.attach(client, sim_session.id) as session:
        outcomes = [await session.run("Fail")]
        await session.send("Think")
        await anyio.sleep(1)
        await session.interrupt()
        outcomes.append(await session.wait())
    assert [(type(outcome), outcome.output) for outcome in outcomes] == [(Failed, None), (Interrupted, None)]
    assert count_reminders(sim_session) == 0


async def test_rejected_reminder_gives_unsatisfied(sim, client, router):
    async def script(agent):
        sim.faults.fail("POST */events", 400, times=100)

    sim_session = sim.session(script, tools=router.tool_definitions())
    async with router.attach(client, sim_session.id) as session:
        outcome = await session.run("Go", timeout=600)
    assert "could not be reminded" in outcome.explanation


@pytest.mark.parametrize("otherwise", ["deny", "escalate"])
async def test_policies_and_gates_do_not_block_the_output(router, run_script, otherwise):
    router.include(Policy(otherwise=otherwise))

    @router.approver(gate=True)
    async def deny_call(call, ctx):
        return Deny("No")

    outcome, _ = await run_script(router, submit_report)
    assert outcome.output == Report("Go")


async def test_policy_rule_that_names_the_tool_applies(router, run_script):
    router.include(Policy(deny=[Rule(TOOL, input={"title": "Go"})]))
    outcome, _ = await run_script(router, submit_report)
    assert outcome.output.title.startswith("You ended your turn")


async def test_approver_that_names_the_tool_can_reject_an_output(router, run_script):
    @router.approver(tool=TOOL, gate=True)
    async def check_output(call, ctx):
        return Deny("Too short") if call.input == {"title": "Go", "score": 0} else None

    outcome, _ = await run_script(router, submit_report)
    assert outcome.output.title.startswith("You ended your turn")


async def test_new_session_without_the_tool_is_refused(sim, client, router):
    with pytest.raises(WiringError, match="tool_definitions"):
        async with router.attach(client, sim.session(omit_output).id):
            pass


async def test_started_session_without_the_tool_is_unsatisfied_without_a_reminder(sim, client, router):
    errors = record_errors(router)
    sim_session = sim.session(omit_output)
    await client.send_events(sim_session.id, [build_user_message("Go")])
    async with router.attach(client, sim_session.id) as session:
        outcome = await session.wait(60)
    assert f"no {TOOL} tool" in outcome.explanation
    assert ([type(error) for error in errors], count_reminders(sim_session)) == ([WiringError], 0)


async def test_included_router_gives_its_output_type(router, run_script):
    parent = Router()
    parent.include(router)
    outcome, _ = await run_script(parent, submit_report)
    assert outcome.output == Report("Go")


async def test_started_session_gets_the_tool(sim, client, router):
    router.include(Policy(otherwise="deny"))
    options = {"agent": sim.agent(submit_report, tools=[]), "environment_id": sim.environment()}
    async with router.start_session(client, **options) as session:
        assert (await session.run("Go")).output == Report("Go")


@pytest.mark.parametrize("output_type", [Callable[[], int], Context, 5, "Missing", Exception, Report("Q3")])
def test_type_without_a_schema_is_refused(output_type):
    with pytest.raises(WiringError, match="output_type"):
        Router(output_type=output_type)


def test_second_output_type_or_tool_of_its_name_is_refused(router):
    with pytest.raises(WiringError, match="output_type"):
        router.include(Router(output_type=int))
    with pytest.raises(WiringError, match="output_type"):
        router.tool(lambda: "", name=TOOL)
