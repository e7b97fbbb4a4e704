"""A terminal prompt that answers approval requests and questions."""

import contextlib
import getpass
import json
import os
import sys
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, TextIO
lazy import termios  # POSIX only

import anyio

from session_router import ConfigurationError, StoreError

from ..inert import fields, visible
from ._errors import AnswerError, NotPendingError
from ._inbox import Inbox
from ._names import find_name
from ._request import Request, RequestState

_MAX_LINE_BYTES = 4096  # the line limit of a terminal in canonical mode


async def prompt(
    inbox: Inbox,
    *,
    by: str | None = None,
    sessions: Collection[str] | None = None,
    input: TextIO | None = None,
    output: TextIO | None = None,
) -> None:
    """Prompt for an answer to each pending request in turn, until cancelled or until `input` ends.

    It skips the requests that `by` may not answer or has already allowed.
    While the store is unavailable, it prints a notice and retries, keeping any answer that was entered.

    Args:
        inbox: The inbox whose requests to answer.
        by: The name to record with each answer. Defaults to the login name.
        sessions: If given, only the requests of the sessions or conversations with these ids are shown.
        input: The terminal to read from. Defaults to standard input.
        output: The stream to write to. Defaults to standard error.

    Raises:
        ConfigurationError: If `input` is not a POSIX terminal.
    """
    terminal = _Terminal(input or sys.stdin, output or sys.stderr)
    by = by or getpass.getuser()
    queue = _PromptQueue(inbox, terminal, by, sessions)
    async with inbox.store:
        with contextlib.suppress(EOFError):
            while True:
                request_id = await queue.wait_for_next_id()
                request = await _retry_store_operation(inbox, terminal, partial(inbox.get, request_id))
                if request and _needs_answer(request, by):
                    await _prompt_for_answer(inbox, request, terminal, by)


def format_request(request: Request) -> str:
    """Return the whole request as text that is safe to print to a terminal."""
    lines = [f"Request {request.id}: {visible(request.tool)}"]
    lines += [f"  {label + ':':<14}{value}" for label, value in request.facts]
    if request.kind == "question":
        lines += ["  Question:", *_quote_lines(visible(request.question, multiline=True))]
        lines += [f"  [{number}] {visible(choice)}" for number, choice in enumerate(request.choices, 1)]
    else:
        for name, value in fields(request.input or {}):
            lines += [f"  Input {name}:", *_quote_lines(value)]
    return "\n".join(lines)


def _quote_lines(text: str) -> list[str]:
    """The prefix prevents a line of the agent's text from imitating a line of the prompt."""
    return [f"    | {line}" for line in text.split("\n")]


def _needs_answer(request: Request, by: str) -> bool:
    has_answered = request.has_approved(by) or find_name(by, request.unchecked_by)
    return request.state is RequestState.PENDING and request.can_answer(by) and not has_answered


class _PromptQueue:
    """The requests that wait for one person. A postponed request goes to the end."""

    def __init__(self, inbox: Inbox, terminal: _Terminal, by: str, sessions: Collection[str] | None) -> None:
        self._inbox = inbox
        self._terminal = terminal
        self._by = by
        self._sessions = sessions
        self._cursor: str | None = None
        self._new_ids: dict[str, None] = {}  # ordered sets
        self._prompted_ids: dict[str, None] = {}

    async def wait_for_next_id(self) -> str:
        while True:
            read_changes = partial(self._inbox.read_changes, self._cursor)
            changes = await _retry_store_operation(self._inbox, self._terminal, read_changes)
            self._cursor = changes.cursor
            for request in sorted(changes.requests, key=lambda request: request.created_at):
                self._record_request(request)
            if changes.has_more:
                continue
            if ids := self._new_ids or self._prompted_ids:
                request_id = next(iter(ids))
                del ids[request_id]
                self._prompted_ids[request_id] = None
                return request_id
            await anyio.sleep(self._inbox.poll)

    def _record_request(self, request: Request) -> None:
        if self._sessions is not None and request.origin not in self._sessions:
            return
        self._prompted_ids.pop(request.id, None)
        if _needs_answer(request, self._by):
            self._new_ids[request.id] = None
            return
        self._new_ids.pop(request.id, None)
        if request.state is RequestState.PENDING and not request.can_answer(self._by):
            notice = f"Request {request.id} for {request.tool} waits for {', '.join(request.approvers)}."
            self._terminal.write_text(f"\n{visible(notice)}\n")


class _Terminal:
    def __init__(self, input: TextIO, output: TextIO) -> None:
        if os.name != "posix" or not input.isatty():  # otherwise `yes |` would approve everything
            raise ConfigurationError("The approval prompt needs a POSIX terminal. Answer through the inbox instead.")
        self._input_fd = input.fileno()
        self._output = output

    def write_text(self, text: str) -> None:
        self._output.write(text)
        self._output.flush()

    async def prompt_line(self, question: str) -> str:
        termios.tcflush(self._input_fd, termios.TCIFLUSH)  # discard input typed before the question
        self.write_text(question)
        await anyio.wait_readable(self._input_fd)
        line = os.read(self._input_fd, _MAX_LINE_BYTES)
        if not line:
            raise EOFError
        return line.decode(errors="replace").strip()


async def _retry_store_operation[T](inbox: Inbox, terminal: _Terminal, operation: Callable[[], Awaitable[T]]) -> T:
    is_reported = False
    while True:
        try:
            return await operation()
        except StoreError as error:
            if not is_reported:
                terminal.write_text(f"\nWaiting for the store: {visible(str(error))}\n")
                is_reported = True
        await anyio.sleep(inbox.poll)


async def _prompt_for_answer(inbox: Inbox, request: Request, terminal: _Terminal, by: str) -> None:
    text = format_request(request)
    minutes, seconds = divmod(int(request.seconds_left), 60)
    # The top of a long input scrolls off the screen, so print the line count.
    summary = f"{visible(request.tool)}: {len(text.splitlines())} lines above, {minutes}:{seconds:02} left."
    terminal.write_text(f"\n{text}\n{summary}\n")
    try:
        while True:
            line = await _read_line_while_pending(inbox, request, terminal)
            if line.lower() == "l":
                return
            try:
                if record_answer := _parse_answer(inbox, request, line):
                    updated = await _retry_store_operation(inbox, terminal, partial(record_answer, by=by))
                    terminal.write_text(f"The request is {updated.status}.\n")
                    return
            except ValueError as error:  # includes InvalidAnswerError
                terminal.write_text(f"Not recorded: {visible(str(error))}\n")
    except AnswerError as error:
        # Consume any answer that is being typed, so that it does not apply to the next request.
        await terminal.prompt_line(f"\n{error} Press Enter to continue. ")


def _format_choices(request: Request) -> str:
    if request.kind == "question":
        choices = ["[NUMBER] choose" if request.choices else "[a TEXT] answer", "[n REASON] decline"]
    else:
        choices = ["[y] allow once"]
        choices += ["[s] allow for the session"] * request.can_allow_for_session
        choices += ['[e {"field": value}] change and allow'] * request.can_update_input
        choices += ["[n REASON] deny"]
    return "  ".join([*choices, "[l] later > "])


def _parse_answer(inbox: Inbox, request: Request, line: str) -> Callable[..., Awaitable[Request]] | None:
    """Return a function that takes `by` and records the answer, or None if `line` is not a choice."""
    choice, _, argument = line.partition(" ")
    allow = partial(inbox.allow, request.id, input_version=request.input_version)
    choices_by_number = {str(number): text for number, text in enumerate(request.choices, 1)}
    match request.kind, choice.lower(), argument.strip():
        case _, "n" | "no", reason:
            return partial(inbox.deny, request.id, reason)
        case "approval", "y" | "yes", "":
            return allow
        case "approval", "s", "":
            return partial(allow, for_session=True)
        case "approval", "e", changes:
            return partial(allow, updated_input=(request.input or {}) | parse_input_changes(changes))
        case "question", "a", text:
            return partial(inbox.answer, request.id, text)
        case "question", number, "" if number in choices_by_number:
            return partial(inbox.answer, request.id, choices_by_number[number])
    return None


def parse_input_changes(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(changes := json.loads(text), dict):
            return changes
    raise ValueError('The changes must be a JSON object of fields and their new values, such as {"cents": 2000}.')


async def _read_line_while_pending(inbox: Inbox, request: Request, terminal: _Terminal) -> str:
    """Read one line. Raises NotPendingError if `request` is resolved first, and EOFError at the end of input."""
    result: str | Exception = EOFError()

    async def wait_for_resolution() -> None:
        nonlocal result
        result = NotPendingError(await inbox.wait(request.id))
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait_for_resolution)
        with contextlib.suppress(EOFError):  # raised below, so that the task group does not wrap it
            result = await terminal.prompt_line(_format_choices(request))
        tasks.cancel_scope.cancel()
    if isinstance(result, Exception):
        raise result
    return result
