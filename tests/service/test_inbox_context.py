"""What a request carries, its hook, changed input and questions, while a service parks and wakes the session."""

import anyio
import pytest

from session_handlers import Inbox, Policy
from session_handlers.approvals import InvalidAnswerError, Questions
from session_router import Store, WiringError

from ..approvals.support import wait_for_result
from ..approvals.team_support import TEAM, build_refund_input, create_team_router
from ..clocks import virtual_time  # noqa: F401
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import Cluster

pytestmark = pytest.mark.anyio
in_memory = pytest.mark.parametrize("location", [":memory:"])


async def request_refund(agent):
    await agent.say("x" * 3000 + "I will refund it.")
    await agent.say((await agent.call("refund", build_refund_input())).text)


async def ask_question(agent):
    await agent.say((await agent.call("ask_user", {"question": "Which colour?"})).text)


async def start_parked_session(sim, cluster, script):
    service = await cluster.start(sweep_every=10**6)
    sim_session = sim.session(script)
    sim_session.fields |= {"title": "Ticket 7", "metadata": {"tenant": "acme"}}
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Please help" + "!" * 3000)
    await anyio.sleep(60)
    assert not sim.streams
    return service, sim_session


@pytest.fixture
async def cluster(sim, router, location):
    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        yield cluster


@pytest.fixture
def inbox():
    return Inbox(poll=1)


@pytest.mark.slow
async def test_parked_request_has_its_context_checks_a_change_and_calls_each_hook_once(sim, router, cluster, inbox):
    router.include(create_team_router(inbox, **TEAM))
    calls = []
    errors = []

    @inbox.on_request
    async def fail_to_notify(request):
        calls.append("failing")
        raise RuntimeError

    @inbox.on_request
    async def notify_slowly(request):
        await anyio.sleep(25)
        calls.append("slow")

    @inbox.on_request
    async def never_return(request):
        await anyio.sleep_forever()

    @router.on_error
    async def record_error(error, ctx):
        errors.append(type(error))

    service, sim_session = await start_parked_session(sim, cluster, request_refund)
    (request,) = await inbox.pending(session_id=sim_session.id)
    assert (request.title, request.metadata, request.schema["required"]) == (
        "Ticket 7",
        {"tenant": "acme"},
        ["order", "cents"],
    )
    assert request.user_message.startswith("Please help") and len(request.user_message) == 2000
    assert request.agent_message.endswith("I will refund it.") and len(request.agent_message) == 2000
    with pytest.raises(InvalidAnswerError, match="frozen"):
        await inbox.allow(request.id, by="ana", updated_input=build_refund_input(order="frozen"))
    await inbox.allow(request.id, by="ana", updated_input=build_refund_input(2000))
    await anyio.sleep(60)
    assert not sim.streams
    await inbox.allow(request.id, by="bo")
    assert "Refunded 2000" in (await service.wait(sim_session.id, 10)).text
    assert (calls, errors) == (["failing", "slow"], [RuntimeError, TimeoutError])


@pytest.mark.slow
@in_memory
async def test_request_after_a_wake_has_the_users_message_and_the_escalated_part(sim, router, cluster, inbox):
    async def run_commands(agent):
        for command in ("make a", "ls && make b"):
            await agent.call("bash", {"command": command}, permission="ask")

    router.include(inbox, Policy(allow=["Bash(ls)"], escalate=["Bash(make *)"], unenforced=["bash"]))
    await start_parked_session(sim, cluster, run_commands)
    await inbox.allow((await inbox.pending())[0].id, by="ana")
    (request,) = await wait_for_result(inbox.pending)
    assert (request.rule, request.part, request.user_message[:11]) == ("Bash(make *)", "make b", "Please help")


@pytest.mark.parametrize(
    ("resolution", "expected_status", "expected_text"),
    [
        ("answer", "answered by ana", "Blue"),
        ("message", "answered by message", "Blue"),
        ("interrupt", "withdrawn", ""),
    ],
)
@pytest.mark.slow
async def test_parked_question_ends_with_its_call(
    sim, router, cluster, inbox, resolution, expected_status, expected_text
):
    router.include(inbox, Questions(inbox))
    notified = []

    @inbox.on_request
    async def record_request(request):
        notified.append(request.id)

    service, sim_session = await start_parked_session(sim, cluster, ask_question)
    (request,) = await inbox.pending(kind="question")
    match resolution:
        case "answer":
            await inbox.answer(request.id, "Blue", by="ana")
        case "message":
            await service.send(sim_session.id, "Blue")
        case "interrupt":
            async with service.watch(sim_session.id) as session:
                await session.interrupt()
    assert expected_text in (await service.wait(sim_session.id, 100)).text
    await anyio.sleep(1)
    resolved = await inbox.get(request.id)
    assert (resolved.status, resolved.answer, notified) == (expected_status, expected_text, [request.id])


@pytest.mark.slow
@pytest.mark.parametrize("script", [request_refund, ask_question])
@in_memory
async def test_hook_that_a_deploy_cancels_is_called_until_it_finishes(sim, router, cluster, inbox, script):
    router.include(create_team_router(inbox), Questions(inbox))
    started_ids = []

    @inbox.on_request
    async def notify_slowly(request):
        started_ids.append(request.id)
        await anyio.sleep(20)

    service = await cluster.start()
    session_id = sim.session(script).id
    await service.add(session_id)
    await service.send(session_id, "Go")
    for duration in 1, 60, 60:
        await service.wake(session_id)
        await anyio.sleep(duration)
        await cluster.stop(service)
        service = await cluster.start()
    assert started_ids == [request.id for request in await inbox.pending()] * 2


@pytest.mark.slow
@in_memory
async def test_question_reopens_when_its_session_returns(sim, router, cluster, inbox):
    router.include(Questions(inbox))
    service, sim_session = await start_parked_session(sim, cluster, ask_question)
    (request,) = await inbox.pending()
    await inbox.handle_missing_session(sim_session.id)
    assert await inbox.pending() == []
    await service.wake(sim_session.id)
    assert await wait_for_result(inbox.pending) == [request]


@pytest.mark.slow
@in_memory
async def test_request_is_found_by_its_external_id(sim, router, cluster, inbox):
    router.include(create_team_router(inbox))
    service = await cluster.start()
    session_id = await service.get_or_create_session(
        "ticket-7", agent=sim.agent(request_refund), environment_id=sim.environment()
    )
    await service.send(session_id, "Go")
    (request,) = await wait_for_result(lambda: inbox.pending(external_id="ticket-7"))
    assert (request.external_id, request.metadata) == ("ticket-7", {})


async def test_invalid_hooks_raise_wiring_error(inbox):
    async def notify(request, ctx):
        pass

    for hook in (print, notify):
        with pytest.raises(WiringError, match="async def hook"):
            inbox.on_request(hook)
