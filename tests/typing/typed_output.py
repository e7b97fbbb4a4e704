"""Uses of typed output, to be type-checked and never run."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

from session_router import Client, Context, Done, Outcome, Router, Service, Session, Unsatisfied


@dataclass
class Report:
    title: str


@dataclass
class Rejection:
    reason: str


class Extension(Router):
    def __init__(self) -> None:
        super().__init__()


class Reviewer(Router[Report]):
    def __init__(self) -> None:
        super().__init__(output_type=Report)


router = Router(output_type=Report)
union_router = Router(output_type=Report | Rejection)
assert_type(Router(), Router[Any])
assert_type(Router(output_type=list[Report]), Router[list[Report]])
assert_type(Router(output_type=Literal["yes", "no"]), Router[Literal["yes", "no"]])
router.include(Extension())


@router.on_finish(Done, max_attempts=10)
async def post_report(outcome: Done[Report], ctx: Context) -> None:
    assert_type(outcome.output, Report)


def accept_untyped(router: Router, session: Session, outcome: Outcome) -> None: ...


async def use_sessions(client: Client) -> None:
    async with router.attach(client, "id") as session:
        outcome = await session.run("Go")
        accept_untyped(router, session, outcome)
        assert_type(outcome.output, Report | None)
        assert_type(outcome.messages[0].text, str)
        assert_type(outcome.failed_threads[0].stop_reason, str)
        if isinstance(outcome, Done):
            assert_type(outcome.output, Report)
    async with Reviewer().attach(client, "id") as reviewer_session:
        assert_type((await reviewer_session.wait()).output, Report | None)
    async with union_router.start_session(client, agent="id", environment_id="id") as union_session:
        match await union_session.run("Go"):
            case Done(output=output):
                assert_type(output, Report | Rejection)
            case Unsatisfied() as unsatisfied:
                assert_type(unsatisfied.output, None)
            case _:
                pass


async def use_service(client: Client) -> None:
    async with Service(union_router, client, name="reviews") as service:
        outcome = await service.run("id", "Go")
        assert_type(outcome.output, Report | Rejection | None)
        if isinstance(outcome, Done):
            assert_type(outcome.output, Report | Rejection)
        async with service.watch("id") as session:
            assert_type((await session.wait()).output, Report | Rejection | None)


async def use_conversation(client: Client) -> None:
    conversation = router.conversation(client, model="claude-sonnet-5", max_tokens=100)
    assert_type((await conversation.send("Go")).output, Report | None)
    if reply := await conversation.fork().resume():
        assert_type(reply.output, Report | None)
    async with conversation.stream("Go") as stream:
        assert_type((await stream.reply()).output, Report | None)
