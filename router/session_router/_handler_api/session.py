"""`Session`, the public interface of an attached session."""

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, Literal, Protocol, cast

from .._core.calls import Call
from .._core.outcomes import AnyOutcome, Outcome
from .._core.runs import Run
from .._core.session_state import SessionState
from .._core.threads import Thread, ThreadState
from .._core.usage import Usage
from ..errors import BadRequestError, SessionError
from ..events import Budget, Event, PreviewEvent, SessionStatusRescheduled, SpanOutcomeEvaluationEnd, ToolUse
from .content import Content, JsonObject, build_blocks
from .event_selectors import (
    EventType,
    Names,
    is_thread_selected,
    parse_thread_selector,
    parse_thread_state,
    resolve_event_classes,
)
from .session_files import SessionFile

type OnTimeout = Literal["detach", "interrupt"]


class SessionController(Protocol):
    """The operations behind `Session`, which validates their arguments and never writes to `state`."""

    @property
    def session_id(self) -> str: ...

    @property
    def state(self) -> SessionState: ...

    @property
    def receives_previews(self) -> bool: ...

    @property
    def is_in_handler(self) -> bool:
        """Whether the current task runs one of the session's handlers, `on_attach` included."""

    @property
    def has_queued_messages(self) -> bool:
        """Whether a message went to a service's queue, so that the stream may not show it yet."""

    def check_attached(self) -> None:
        """Raise the attach's failure, or SessionError if the attach has ended."""

    async def send_message(self, events: list[JsonObject]) -> None: ...

    async def wait_for_outcome(
        self, events: list[JsonObject] | None, timeout: float | None, on_timeout: OnTimeout
    ) -> Outcome:
        """Send `events`, if item, and return the outcome of the turn."""

    async def send_interrupt(self, thread: Thread | None) -> None: ...

    async def answer_call(self, call_id: str, answer: object) -> None: ...

    async def wait_for_thread(
        self, thread: Thread, condition: Callable[[], bool], timeout: float | None
    ) -> ThreadState:
        """Return the state in which `condition` held or the thread ended, even if it lasted for only one event."""

    async def archive_thread(self, thread: Thread) -> None: ...

    async def archive_session(self) -> None: ...

    async def update_budget(self, budget: JsonObject | None) -> None: ...

    async def refresh_threads(self) -> None: ...

    async def list_files(self, names: Collection[str], timeout: float) -> list[SessionFile]: ...

    def subscribe_to_events(
        self, is_selected: Callable[[Event, str | None], bool], *, until_outcome: bool
    ) -> AsyncIterator[Event]:
        """Iterate over the events for which `is_selected(event, thread_id)` is true."""


class Session[T = Any]:
    """An attached session: the value of `Router.attach`, and `ctx.session` in handlers. Its properties are live.

    Methods that send a request raise `APIError` if the API rejects it. After routing has failed, they raise that error.
    """

    def __init__(self, controller: SessionController) -> None:
        self._controller = controller
        self._state = controller.state

    def __repr__(self) -> str:
        return f"<Session {self.id} {self.status}>"

    @property
    def id(self) -> str:
        """The session's id."""
        return self._controller.session_id

    @property
    def title(self) -> str | None:
        """The session's title, if it has one."""
        return self._state.labels.title

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the session's metadata, without the `session_router` key that this library adds."""
        return self._state.labels.metadata

    @property
    def external_id(self) -> str | None:
        """The id that was passed to `Service.get_or_create_session`, if that created the session."""
        return self._state.labels.external_id

    @property
    def status(self) -> Literal["idle", "running", "rescheduling", "terminated"]:
        """The session's status. `idle` does not imply that the turn has an outcome."""
        turn = self._state.turn
        if turn.end_reason:
            return "terminated"
        if isinstance(turn.status.value, SessionStatusRescheduled):
            return "rescheduling"
        return "running" if turn.is_running else "idle"

    @property
    def threads(self) -> Mapping[str, Thread]:
        """All threads by id, including the primary and ended threads."""
        return self._state.threads.by_id

    @property
    def primary(self) -> Thread:
        """The thread of the agent that the session was created with."""
        return self._state.threads.primary

    @property
    def runs(self) -> Mapping[str, Run]:
        """All workflow runs by id."""
        return MappingProxyType(self._state.runs.all_runs)

    @property
    def open_calls(self) -> tuple[Call, ...]:
        """The calls of all threads that wait for a client's answer."""
        return tuple(open_call.call for open_call in self._state.calls.open_calls.values())

    @property
    def usage(self) -> Usage:
        """The total usage of all threads."""
        return self._state.meter.get_usage()

    @property
    def budget(self) -> Budget | None:
        """The cost cap, if there is one."""
        return self._state.budget.value

    @property
    def agent(self) -> dict[str, Any]:
        """The agent's configuration, as returned by the API."""
        return self._state.agent.value or {}

    @property
    def async_tools(self) -> bool:
        """Whether agents keep running while their calls are open."""
        return self._state.calls.has_async_tools

    @property
    def evaluation(self) -> SpanOutcomeEvaluationEnd | None:
        """The grader's latest evaluation, including one with the result `needs_revision`."""
        return self._state.turn.evaluation.value

    async def run(
        self,
        *content: Content,
        system: str | None = None,
        timeout: float | None = None,
        on_timeout: OnTimeout = "detach",
    ) -> AnyOutcome[T]:
        """Send a message and return the outcome of its turn, like `send` followed by `wait`.

        Args:
            *content: The text, images and documents of the message.
            system: A system message to send after it.
            timeout: Seconds to wait, or None for no limit.
            on_timeout: As for `wait`.

        Raises:
            TimeoutError: There was no outcome within `timeout`.
            SessionError: As for `send` and `wait`.
            TypeError: An item of `content` has an unsupported type.
            ValueError: The message is empty, or `on_timeout` is invalid.
        """
        self._check_can_wait("run", on_timeout)
        events = build_message_events(content, system)
        return await self._wait_for_outcome(None if self._state.turn.end_reason else events, timeout, on_timeout)

    async def wait(self, timeout: float | None = None, *, on_timeout: OnTimeout = "detach") -> AnyOutcome[T]:
        """Return the outcome of the current turn, or of the last turn if it has ended.

        It returns after observers have received every event up to the outcome.

        Args:
            timeout: Seconds to wait, or None for no limit.
            on_timeout: `"detach"` leaves the session running, and billed, after a timeout. `"interrupt"` interrupts it.

        Raises:
            TimeoutError: There was no outcome within `timeout`.
            SessionError: The caller is one of this session's handlers, the attach has ended, or the session stayed
                idle without processing a message.
            ValueError: `on_timeout` is invalid.
        """
        self._check_can_wait("wait", on_timeout)
        return await self._wait_for_outcome(None, timeout, on_timeout)

    async def send(self, *content: Content, system: str | None = None) -> None:
        """Send a message. In a service, this calls `Service.send`.

        While open calls prevent the session from accepting messages, they are held in order and this returns
        immediately. If a held message then fails, the next `wait()` raises. Leaving the attach block raises if a
        message has failed or is still held.

        Args:
            *content: The text, images and documents of the message.
            system: A system message to send after it.

        Raises:
            SessionError: The session or the attach has ended.
            TypeError: An item of `content` has an unsupported type.
            ValueError: The message or `system` is empty.
        """
        await self._controller.send_message(build_message_events(content, system))

    async def define_outcome(
        self, description: str, rubric: str | Mapping[str, Any], *, max_iterations: int | None = None
    ) -> None:
        """Start work that a grader evaluates against a rubric.

        Args:
            description: The task for the agent.
            rubric: The rubric's text, or `{"type": "file", "file_id": ...}`.
            max_iterations: The maximum number of evaluations. None uses the server's default.

        Raises:
            SessionError: The session or the attach has ended.
        """
        event: JsonObject = {"type": "user.define_outcome", "description": description}
        event["rubric"] = {"type": "text", "content": rubric} if isinstance(rubric, str) else dict(rubric)
        if max_iterations is not None:
            event["max_iterations"] = max_iterations
        await self._controller.send_message([event])

    async def interrupt(self, thread: str | Thread | None = None) -> None:
        """Interrupt one thread or the session. It returns when the server accepts the request, before threads stop.

        Args:
            thread: A thread or its id. None interrupts the whole session.

        Raises:
            SessionError: `thread` is unknown or belongs to an open workflow run, or the attach has ended.
        """
        self._controller.check_attached()
        target = None if thread is None else self._get_thread(thread)
        if target and target.run_id in self._state.runs.open_runs:
            raise SessionError(
                f"The thread {target.id} belongs to an open workflow run, so an interrupt would not stop it. "
                "To end the run, ask the agent in a message."
            )
        await self._controller.send_interrupt(target)

    async def answer(self, call: Call | ToolUse | str, answer: object) -> None:
        """Answer an open call manually.

        Args:
            call: The call, its tool use event or its id.
            answer: `Allow()` or `Deny()` if the call requires a confirmation, otherwise its result or a `ToolError`.

        Raises:
            SessionError: The call is not open, is answered elsewhere or requires another kind of answer; an auditor
                failed; or the attach has ended.
            TypeError: `answer` is not one of the values above.
        """
        self._controller.check_attached()
        await self._controller.answer_call(call if isinstance(call, str) else call.id, answer)

    async def wait_for_thread(
        self, thread: str | Thread, *states: ThreadState | str, timeout: float | None = None
    ) -> ThreadState:
        """Wait until `thread` is in one of `states`, and return that state.

        Args:
            thread: A thread or its id.
            *states: The states to wait for.
            timeout: Seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The thread reached none of `states` within `timeout`.
            SessionError: `thread` is unknown, or ended in another state.
            ValueError: `states` is empty.
            WiringError: An item of `states` is not a thread state.
        """
        expected_states = set(map(parse_thread_state, states))
        if not expected_states:
            raise ValueError("states is empty. Pass at least one state, such as ThreadState.IDLE.")
        target = self._get_thread(thread)
        state = await self._controller.wait_for_thread(target, lambda: target.state in expected_states, timeout)
        if state not in expected_states:
            raise SessionError(
                f"The thread {target.id} is {state}, and will not become {' or '.join(sorted(expected_states))}."
            )
        return state

    async def archive_thread(self, thread: str | Thread, *, interrupt: bool = False, timeout: float = 60) -> None:
        """Archive a child thread, so that it no longer counts toward the session's thread limit.

        Args:
            thread: A thread or its id. If it is already archived, nothing happens.
            interrupt: Whether to interrupt the thread first and wait until it stops. Required if it is working.
            timeout: Seconds to wait for the interrupted thread to stop.

        Raises:
            TimeoutError: The thread did not stop within `timeout`.
            SessionError: `thread` is unknown, is the primary, belongs to an open workflow run, or is working while
                `interrupt` is False; or the attach has ended.
        """
        self._controller.check_attached()
        target = self._get_thread(thread)
        if target.is_primary:
            raise SessionError("The primary thread cannot be archived. Use session.archive().")
        if target.state is ThreadState.ARCHIVED:
            return
        if target.run_id in self._state.runs.open_runs:
            raise SessionError(
                f"The thread {target.id} belongs to an open workflow run, which archives it when it ends. "
                "To end the run, ask the agent in a message."
            )

        def is_stopped() -> bool:
            return target.state is ThreadState.IDLE and target.stop_reason is not None

        if interrupt and not (is_stopped() or target.ended):
            with contextlib.suppress(BadRequestError):  # the thread ended before the interrupt arrived
                await self.interrupt(target)
            await self._controller.wait_for_thread(target, is_stopped, timeout)
        elif target.working:
            raise SessionError(f"The thread {target.id} is {target.state}. Wait for it, or pass interrupt=True.")
        await self._controller.archive_thread(target)

    async def archive(self) -> None:
        """Archive the session, which must be idle. This ends it and keeps its history.

        Raises:
            SessionError: The attach has ended.
        """
        self._controller.check_attached()
        await self._controller.archive_session()

    async def set_budget(self, *, cents: int | None) -> None:
        """Raise or remove the cost cap. A session that is paused at the cap resumes.

        Args:
            cents: The new cap in US cents. None removes the cap permanently.

        Raises:
            SessionError: The attach has ended.
            ValueError: `cents` is neither a positive integer nor None.
        """
        self._controller.check_attached()
        if cents is not None and (type(cents) is not int or cents <= 0):
            raise ValueError(f"cents must be a positive integer or None, got {cents!r}.")
        budget = {"type": "limit", "max_list_cost": {"amount": str(cents), "currency": "USD"}} if cents else None
        await self._controller.update_budget(budget)

    async def refresh(self) -> None:
        """List the threads again, to update what no event reports: child usage, and archiving by other clients.

        Raises:
            SessionError: The attach has ended.
        """
        self._controller.check_attached()
        await self._controller.refresh_threads()

    async def list_files(self, *names: str, timeout: float = 60) -> list[SessionFile]:
        """Return the files in the session's output directory, `/mnt/session/outputs`.

        The API lists an output a few seconds after the turn. This therefore waits until 5 seconds after the latest
        event, or 10 if it finds no file, and while the listing still changes.

        Args:
            *names: File names to wait for instead. As soon as they are listed, all listed files are returned.
            timeout: The maximum seconds to wait. With 0, the files that are listed now are returned.

        Raises:
            TimeoutError: One of `names` was not listed within `timeout`.
            TypeError: An item of `names` is not a string.
            ValueError: `timeout` is negative.
        """
        if not all(isinstance(name, str) for name in names):
            raise TypeError('Pass each name as its own argument, as in list_files("a.csv", "b.csv").')
        if not timeout >= 0:
            raise ValueError(f"timeout must be zero or more, got {timeout!r}.")
        return await self._controller.list_files(names, timeout)

    def events(
        self, *types: EventType, thread: Names | None = None, until_outcome: bool = False
    ) -> AsyncIterator[Event]:
        """Iterate over the session's events until it ends.

        Iteration resumes from the attach, the last `wait()` or the last loop, so no event is missed between a `send`
        and the loop.

        Args:
            *types: Event classes, type names or patterns, as for `Router.on`. Defaults to all events except previews.
            thread: `"primary"`, `"children"` or thread ids. None selects every thread.
            until_outcome: Whether to stop when the current turn ends.

        Raises:
            SessionError: `types` selects previews that the attach did not request, or `until_outcome` is used in a
                handler, after the attach has ended or while a message may be in a service's queue.
            WiringError: `types` or `thread` is invalid.
        """
        classes = resolve_event_classes(types or ["*"])
        if until_outcome:
            self._check_can_wait("events", "detach")
            if self._controller.has_queued_messages:
                raise SessionError(
                    "The message may still be queued, so until_outcome cannot identify its turn. Use wait()."
                )
        if any(issubclass(cls, PreviewEvent) for cls in classes) and not self._controller.receives_previews:
            raise SessionError("This attach did not request previews. Use router.attach(..., previews=True).")
        selector = parse_thread_selector(thread)
        threads = self._state.threads

        def is_selected(event: Event, thread_id: str | None) -> bool:
            return (
                type(event) in classes
                and not event.queued
                and is_thread_selected(selector, threads.get_thread(thread_id))
            )

        return self._controller.subscribe_to_events(is_selected, until_outcome=until_outcome)

    async def _wait_for_outcome(
        self, events: list[JsonObject] | None, timeout: float | None, on_timeout: OnTimeout
    ) -> AnyOutcome[T]:
        return cast("AnyOutcome[T]", await self._controller.wait_for_outcome(events, timeout, on_timeout))

    def _check_can_wait(self, method: str, on_timeout: str) -> None:
        if on_timeout not in ("detach", "interrupt"):
            raise ValueError(f"on_timeout must be 'detach' or 'interrupt', not {on_timeout!r}.")
        if self._controller.is_in_handler:
            raise SessionError(
                f"{method}() waits for this session's handlers, so it would never return if a handler called it. "
                "Use send() here, and @router.on_finish for the outcome."
            )
        self._controller.check_attached()

    def _get_thread(self, thread: str | Thread) -> Thread:
        thread_id = thread.id if isinstance(thread, Thread) else thread
        if thread_id not in self.threads:
            raise SessionError(f"The session has no thread {thread_id!r}. Its threads are in session.threads.")
        return self.threads[thread_id]


def build_message_events(content: tuple[Any, ...], system: str | None) -> list[JsonObject]:
    parts = [part for item in content for part in (item if isinstance(item, list | tuple) else [item])]
    events = [{"type": "user.message", "content": build_blocks(parts)}]
    if system is not None:
        # The API accepts a system message only as the last event, directly after the user message.
        events.append({"type": "system.message", "content": build_blocks([system])})
    if not all(event["content"] for event in events):
        raise ValueError("A message cannot be empty. Pass text, an image or a document.")
    return events
