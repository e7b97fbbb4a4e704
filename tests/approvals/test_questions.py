"""Questions in an attach, answered from Python, the terminal and Slack."""

import pytest

from session_handlers import Inbox
from session_handlers.approvals import InvalidAnswerError, NotEligibleError, NotPendingError, Questions
from session_router import ConfigurationError, DeferredCalls, Router

from ..session.support import build_custom_call
from .slack_support import POST, POST_EPHEMERAL, UPDATE, get_buttons, join_texts
from .support import ESCAPED_TEXT, POLL_INTERVAL, UNSAFE_TEXT, asyncio_only, on_each_database
from .team_support import wait_for_result_text
from .terminal_support import run_prompt

pytestmark = [pytest.mark.anyio, asyncio_only]


def attach_questions(approval_harness, **options):
    inbox = Inbox(approval_harness.location, poll=POLL_INTERVAL)
    router = Router()
    router.include(inbox, Questions(inbox, **options))
    return approval_harness.attach_router(router)


async def ask_question(approval_harness, question="Which colour?", **input):
    return await approval_harness.create_request(build_custom_call("ask_user", input={"question": question, **input}))


@pytest.mark.slow
@on_each_database
async def test_question_survives_a_restart_and_accepts_only_a_choice_from_an_approver(approval_harness):
    inbox = approval_harness.inbox
    async with attach_questions(approval_harness, approvers=["ana"]):
        call, request = await ask_question(approval_harness, choices=["Red", "Blue"])
    assert (request.kind, request.question, request.choices) == ("question", "Which colour?", ("Red", "Blue"))
    with pytest.raises(InvalidAnswerError, match="choices"):
        await inbox.answer(request.id, "Green", by="ana")
    with pytest.raises(InvalidAnswerError, match="is a question"):
        await inbox.allow(request.id, by="ana")
    with pytest.raises(NotEligibleError):
        await inbox.answer(request.id, "Red", by="bo")
    await inbox.answer(request.id, " blue", by="ana")
    async with attach_questions(approval_harness):
        assert await wait_for_result_text(approval_harness, call) == "Blue"
    (answered,) = await inbox.list_resolved()
    assert (answered.status, answered.question, answered.answer) == ("answered by ana", "Which colour?", "Blue")


async def test_answer_to_a_call_that_was_answered_elsewhere_is_not_recorded(approval_harness):
    async with attach_questions(approval_harness):
        call, request = await ask_question(approval_harness)
    await DeferredCalls(approval_harness.location).answer_call(request.origin, call.id, "Red", by="job")
    with pytest.raises(NotPendingError, match="answered by job"):
        await approval_harness.inbox.answer(request.id, "Blue", by="ana")
    assert (await approval_harness.inbox.get(request.id)).answer == ""


@pytest.mark.slow
async def test_unanswered_question_expires_with_an_error_result(approval_harness):
    async with attach_questions(approval_harness, timeout=0.05):
        call = approval_harness.emit_call(build_custom_call("ask_user", input={"question": "Which colour?"}))
        assert "timed out" in await wait_for_result_text(approval_harness, call)
    assert [request.state for request in await approval_harness.inbox.list_resolved()] == ["expired"]


@pytest.mark.parametrize(
    "input", [{"question": " "}, {"question": "x" * 4001}, {"question": "Which?", "choices": ["a", "A "]}]
)
@pytest.mark.slow
async def test_invalid_question_gets_an_error_result_and_no_request(approval_harness, input):
    async with attach_questions(approval_harness):
        call = approval_harness.emit_call(build_custom_call("ask_user", input=input))
        await wait_for_result_text(approval_harness, call)
    assert call.result["is_error"]
    assert await approval_harness.inbox.pending() == []


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"approvers": "ana"}, {"approvers": ["a"], "on_message": "answer"}]
)
async def test_invalid_options_raise_configuration_error(options):
    with pytest.raises(ConfigurationError):
        Questions(Inbox(), **options)


@pytest.mark.slow
async def test_terminal_answers_and_declines_questions(approval_harness):
    async with attach_questions(approval_harness), run_prompt(approval_harness.inbox) as terminal:
        for input, lines, expected_result in [
            ({"choices": ["Red", UNSAFE_TEXT]}, ["y", "3", "1"], "Red"),
            ({}, ["a", "a Sky blue"], "Sky blue"),
            ({}, ["n Ask bo"], "The person declined to answer. Ask bo"),
        ]:
            call, _ = await ask_question(approval_harness, **input)
            for line in lines:
                await terminal.answer_prompt(line)
            assert await wait_for_result_text(approval_harness, call) == expected_result
    assert f"    | Which colour?\n  [1] Red\n  [2] {ESCAPED_TEXT}\n" in terminal.screen.getvalue()


@pytest.mark.slow
async def test_slack_answers_questions(approval_harness, slack):
    async with attach_questions(approval_harness), slack.create_app().running():
        call, _ = await ask_question(approval_harness, UNSAFE_TEXT, choices=["Red", "Blue", "x" * 200])
        message = await slack.wait_for_call(POST)
        assert ESCAPED_TEXT in join_texts(message)
        assert max(map(len, get_buttons(message))) == 75
        await slack.click_button(message, "2. Blue")
        assert await wait_for_result_text(approval_harness, call) == "Blue"
        assert "Answer: Blue" in join_texts(await slack.wait_for_call(UPDATE))

        call, _ = await ask_question(approval_harness)
        message = await slack.wait_for_call(POST, 1)
        await slack.click_button(message, "Answer")
        assert "blank" in join_texts(await slack.wait_for_call(POST_EPHEMERAL))
        await slack.click_button(message, "Answer", reason="Sky blue")
        assert await wait_for_result_text(approval_harness, call) == "Sky blue"
