"""Runs one turn: requests a reply, answers its calls and repeats. Shuts down in order after any error."""

import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial

import anyio
from attrs import evolve

from .. import events
from .._core.outcomes import Failed, Interrupted
from .._core.output_tracker import MAX_REMINDERS, REMINDER_TEXT, Output
from .._core.threads import Thread, ThreadState
from .._dispatch.answers import CANCELLED_TEXT
from .._dispatch.observers import Observers
from .._dispatch.spool import MAX_BACKLOG_BYTES, MAX_QUEUE_BYTES, Spool
from .._handler_api.content import JsonObject
from .._http.bodies import encode_body
from .._timing import BEST_EFFORT_TIMEOUT
from ..errors import BadRequestError, LimitError, RouterError
from ..events import _json_fallback
from . import message_rules
from .chat_spans import trace_reply
from .event_emitter import EventEmitter, Listener
from .history_store import HistoryStore
from .message_history import MessageHistory
from .message_rules import MessageAction
from .model_requester import ModelRequester
from .reply import FINAL_STOP_REASONS, Reply
from .reply_calls import ReplyCallRunner, UndeliveredResults, build_open_calls
from .request_settings import RequestSettings
from .turn_messages import count_reminders, find_turn_output, list_reply_contents
from .turn_runtime import TurnRuntime


class TurnRunner:
    def __init__(
        self,
        runtime: TurnRuntime,
        thread: Thread,
        history: MessageHistory,
        history_store: HistoryStore | None,
        undelivered_results: UndeliveredResults,
        listener: Listener | None,
    ) -> None:
        self._runtime = runtime
        self._thread = thread
        self._history = history
        self._history_store = history_store
        self._spool = Spool(MAX_QUEUE_BYTES, MAX_BACKLOG_BYTES)
        self._observers = Observers(runtime, self._spool)
        self._emitter = EventEmitter(runtime, self._observers, thread, listener)
        self._calls = ReplyCallRunner(
            runtime, self._observers, self._emitter, thread, undelivered_results, check_ownership=self._save_history
        )
        self._exit_stack = contextlib.AsyncExitStack()

    @contextlib.asynccontextmanager
    async def open_turn(self, grace: float) -> AsyncIterator[None]:
        """Own the turn's tasks. On exit, observers have handled every event unless the block is cancelled."""
        runtime = self._runtime
        has_failed = True
        async with self._exit_stack, runtime.open_tasks():
            try:
                with runtime.body_scope:
                    yield
                    if not self._calls.is_flushed:  # a tool that timed out may still save a result for its business key
                        with anyio.move_on_after(grace):
                            await runtime.notifier.wait_until(lambda: self._calls.is_flushed)
                    await self._observers.wait_until_drained()
                    await runtime.wait_for_handler_tasks(grace)
            except BaseException as error:
                await self._abort_turn(grace, has_failed=isinstance(error, Exception))
                raise
            else:
                if runtime.failure:
                    await self._abort_turn(grace, has_failed=True)
                    raise runtime.failure
                has_failed = False
            finally:
                await self._release_resources(grace, has_failed=has_failed)

    async def run_attach_handlers(self) -> None:
        """Run the attach handlers and prune old records, for a history that is new to this process."""
        runtime = self._runtime
        for handler in runtime.routes.attach_handlers:
            await runtime.run_handler(partial(handler.function, runtime.create_context(self._thread)))
        if self._history_store and self._history.is_unfinished:  # after a crash, no outcome has reported these
            for content in list_reply_contents(self._history):
                self._emitter.record_message("", content)
        if self._history_store and runtime.routes.tools:
            # A process may have crashed between saving results and erasing them.
            runtime.set_open_calls(self._thread.calls)
            await self._calls.records.prune_records()
            for call_id in await self._observers.closures.watch_recorded_calls():
                if call_id not in self._thread.calls:
                    self._observers.closures.close_call(call_id, self._thread)

    async def apply_message(self, content: str | list[JsonObject], send_time: float) -> MessageAction:
        """Apply the `on_message` of the deferred calls. Return whether the message must still be sent, and when."""
        if not await self._find_deferred_calls():
            return "send"
        return await message_rules.apply_message(self._runtime.store, self._thread, content, send_time)

    async def run_turn(
        self,
        content: str | list[JsonObject] | None,
        requester: ModelRequester,
        get_settings: Callable[[], RequestSettings],
        max_turns: int,
    ) -> Reply:
        """Send `content` and return the last reply of its turn. If it is None, finish the unfinished turn."""
        history = self._history
        emitter = self._emitter
        # A forced tool_choice applies to one request: repeated, it would make the model call the tool without end.
        is_mid_turn = not content and (self._thread.calls or history.metadata.is_paused or history.has_trailing_results)
        applied_choice = get_settings().fields.get("tool_choice") if is_mid_turn else None
        reply: Reply | None = None
        if not content:
            await self._find_deferred_calls()
        for _ in range(max_turns):
            get_settings()  # validates the settings before any tool runs
            if self._runtime.routes.session_checks:
                await self._runtime.run_session_checks(get_settings().agent_definition, self._thread)
            # Open calls are cancelled if there is a new message, because it may tell the model to stop.
            await self._answer_calls(refusal=CANCELLED_TEXT if content else None)
            if self._thread.calls:
                return self._suspend_turn(reply or _rebuild_last_reply(history))
            new_messages: list[bytes] = []
            if content and not history.metadata.is_paused:
                new_messages = [encode_body({"role": "user", "content": content})]
                emitter.pending_user_content = (
                    [{"type": "text", "text": content}] if isinstance(content, str) else content
                )
                content = None
            emitter.set_thread_state(ThreadState.RUNNING)
            request_settings = get_settings()
            choice = request_settings.fields.get("tool_choice")
            if not new_messages and (content or choice == applied_choice):
                request_settings = request_settings.unforced_settings
            applied_choice = choice
            try:
                reply, output, is_reminded = await self._fetch_and_save(
                    requester, request_settings, new_messages, may_end_turn=not content
                )
            except BadRequestError:
                if not content:
                    raise
                history.metadata.is_paused = False  # the paused reply cannot be continued, and must not block `content`
                history.discard_thread("repaired")
                continue
            self._emit_reply_and_calls(reply)
            if is_reminded:
                emitter.pending_user_content = [{"type": "text", "text": REMINDER_TEXT}]
            elif not (content or self._thread.calls or history.metadata.is_paused):
                emitter.finish_turn(reply, output)
                return evolve(reply, output=output.value) if output else reply
        raise LimitError(
            f"The model has not finished after {max_turns} replies. Call resume() to continue, or raise max_turns=."
            + (" Your message was not sent, as an earlier turn had to end first." if content else "")
        )

    async def cancel_calls(self) -> None:
        if await self._find_deferred_calls():
            await message_rules.cancel_deferrals(self._runtime.store, self._thread.id)
        if self._thread.calls:
            await self._answer_calls(refusal=CANCELLED_TEXT)
            self._emitter.emit_outcome(Interrupted(usage=self._thread.usage), "interrupted")

    async def _find_deferred_calls(self) -> bool:
        if self._thread.calls:
            await self._exit_stack.enter_async_context(self._runtime.store)
        return await self._calls.find_deferred_calls()

    def _suspend_turn(self, reply: Reply) -> Reply:
        """Leave the turn unfinished, because it waits only on deferred calls."""
        outcome = self._calls.suspend_jobs()
        self._emitter.emit_outcome(evolve(outcome, text=reply.text), "requires_action")
        return evolve(reply, deferred_calls=outcome.calls)

    async def _fetch_and_save(
        self, requester: ModelRequester, settings: RequestSettings, new_messages: list[bytes], *, may_end_turn: bool
    ) -> tuple[Reply, Output | None, bool]:
        """Save the reply before observers receive it or its calls start. If that fails, undo the exchange.

        Also return the output if the reply ends the turn, and whether a reminder was added because there is none.
        """
        history = self._history
        previous = history.copy() if self._history_store else history
        request_reply = partial(requester.request_reply, history, settings, new_messages, self._emitter)
        reply = await trace_reply(request_reply, settings.fields["model"], self._runtime.conversation_id)
        output = None
        is_reminded = False
        if may_end_turn and reply.stop_reason in FINAL_STOP_REASONS and (tool := self._runtime.routes.output_tool):
            output = find_turn_output(history, tool)
            is_reminded = output is None and count_reminders(history) < MAX_REMINDERS
        if is_reminded:  # saved with the reply, so that the turn is unfinished after a crash
            history.add_message("user", REMINDER_TEXT)
            history.metadata.is_turn_ended = False
        try:
            await self._save_history()
        except BaseException:
            history.restore_from(previous)
            raise
        return reply, output, is_reminded

    def _emit_reply_and_calls(self, reply: Reply) -> None:
        self._thread.calls = build_open_calls(self._history, self._runtime.routes, self._thread.id)
        self._runtime.record_tool_names({block["id"]: block["name"] for block in reply.content if "input" in block})
        self._emitter.emit_reply(reply)
        for call in self._thread.calls.values():
            fields = {"id": call.id, "name": call.name, "input": call.input, "evaluated_permission": call.permission}
            self._emitter.emit_event(events.AgentCustomToolUse, fields)

    async def _answer_calls(self, refusal: str | None) -> None:
        if not self._thread.calls:
            return
        # The store is opened only here, because a turn without calls does not need it.
        await self._exit_stack.enter_async_context(self._runtime.store)
        if not self._history.saved_count:  # imported calls: approval requests depend on the stored generation
            await self._save_history()
        # Read again, so that each call's permission is that of the tool which will run it.
        self._thread.calls = build_open_calls(self._history, self._runtime.routes, self._thread.id)
        self._emitter.set_thread_state(ThreadState.REQUIRES_ACTION, "requires_action")
        self._calls.start_jobs(
            self._history.metadata.maybe_started_call_ids, self._history.metadata.removed_tools, refusal=refusal
        )
        await self._calls.wait_until_answered()
        if self._calls.is_answered:
            await self._deliver_results()

    async def _deliver_results(self) -> None:
        results = self._calls.build_result_blocks()
        toolsets = {tool_use["id"]: tool_use.get("toolset_name") for tool_use in self._history.open_tool_uses}
        for result in results:
            if toolset := toolsets[result["tool_use_id"]]:
                result["toolset_name"] = toolset
        self._history.add_message("user", results)
        try:
            await self._save_history()
        except BaseException:
            self._history.messages.pop()
            self._calls.close_jobs(is_delivered=False)
            raise
        self._thread.calls = {}
        self._calls.close_jobs(is_delivered=True)

    async def _save_history(self) -> None:
        if self._history_store:
            await self._history_store.save_history(self._runtime.store, self._history)

    async def _abort_turn(self, grace: float, *, has_failed: bool) -> None:
        """After an error or a cancellation, give running tools and then observers `grace` seconds each."""
        calls = self._calls
        usage = self._thread.usage
        self._emitter.abandon_request()
        calls.cancel_unstarted_jobs()
        with anyio.move_on_after(grace, shield=True):
            await self._runtime.notifier.wait_until(lambda: calls.is_flushed)
        with anyio.CancelScope(shield=True), contextlib.suppress(RouterError):  # the next turn tries again
            if calls.is_answered:
                await self._deliver_results()
        calls.close_jobs(is_delivered=False)
        if self._thread.state is not ThreadState.IDLE:
            outcome = Failed(usage=usage, stop_reason="error") if has_failed else Interrupted(usage=usage)
            self._emitter.emit_outcome(outcome, "error" if has_failed else "interrupted")
        with anyio.move_on_after(grace, shield=True):
            await self._observers.wait_until_drained()

    async def _release_resources(self, grace: float, *, has_failed: bool) -> None:
        try:
            with anyio.move_on_after(BEST_EFFORT_TIMEOUT, shield=True):
                await self._calls.records.erase_closed_records()
            ctx = self._runtime.create_context(self._thread)
            await self._observers.retries.finish_deliveries(ctx, grace, has_failed=has_failed)
        finally:
            self._runtime.cancel_tasks()
            self._calls.abandon_threads()
            self._spool.close()


def _rebuild_last_reply(history: MessageHistory) -> Reply:
    """Return the reply whose calls are open. The history has only its content."""
    message = _json_fallback.parse_json(history.messages[-1])
    return Reply(id="", model="", content=message["content"], stop_reason="tool_use", raw=message | {"usage": {}})
