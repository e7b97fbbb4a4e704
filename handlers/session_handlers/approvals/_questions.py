"""The tool with which an agent asks a person a question."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, Literal

import msgspec
from attrs import evolve

from session_router import (
    Answered,
    Call,
    CallClosed,
    ConfigurationError,
    Context,
    Defer,
    Escalate,
    Router,
    Store,
    ToolError,
    Transaction,
)

from ._inbox import Inbox
from ._names import normalize_name
from ._question_delivery import close_question, record_answer_text, restore_question
from ._request_row import RequestRow

_MIN_TIMEOUT = 0.001
_DESCRIPTION = (
    "Ask a person a question, and wait for the answer. Use it when you need a decision or a fact that only a person "
    "can give. The answer may take hours."
)

type _Choices = Annotated[tuple[Annotated[str, msgspec.Meta(max_length=200)], ...], msgspec.Meta(max_length=10)]


class Questions(Router):
    """Gives the agent a tool that puts a question in an inbox. The call is deferred until someone answers.

    Args:
        inbox: The inbox in which the questions appear.
        name: The tool's name.
        description: The tool's description, which tells the model when to ask and whom.
        timeout: The seconds after which the agent gets an error result.
        approvers: The names of the people who may answer. By default, anyone may.
        on_message: What the user's next message does, as in `Defer`. The default is `"answer"`, or `"queue"` if there
            are `approvers`.

    Raises:
        ConfigurationError: If an option is invalid, or `on_message="answer"` would bypass `approvers`.
    """

    def __init__(
        self,
        inbox: Inbox,
        *,
        name: str = "ask_user",
        description: str = _DESCRIPTION,
        timeout: float = 86400,
        approvers: Collection[str] | None = None,
        on_message: Literal["answer", "queue", "interrupt"] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(inbox, Inbox):
            raise ConfigurationError(f"Questions takes an Inbox, got {type(inbox).__name__}.")
        try:
            self._approvers = Escalate(approvers=approvers).approvers or ()
            self._defer = Defer(timeout=timeout, on_message=on_message or ("queue" if approvers else "answer"))
        except (TypeError, ValueError) as error:
            raise ConfigurationError(str(error)) from None
        if approvers and on_message == "answer":
            raise ConfigurationError('on_message="answer" would let the user answer for the approvers. Remove one.')
        self._inbox = inbox
        self._tool_name = name
        self.tool(self._ask_question, name=name, description=description, idempotent=True)
        self.on_attach(self._restore_questions)
        self.on_answer(self._record_answer)
        self.on_call_closed(tool=name)(self._close_question)

    def join_service(self, name: str, store: Store) -> None:
        """Pass a service's name and store to the inbox. `Service` calls this.

        Args:
            name: The service's name.
            store: The service's store.
        """
        self._inbox.join_service(name, store)

    async def handle_missing_session(self, session_id: str) -> None:
        """Withdraw the session's questions. They reopen if the session returns. `Service` calls this.

        Args:
            session_id: The id of a session for which the API returns 404.
        """
        await self._inbox.handle_missing_session(session_id)

    async def _ask_question(
        self,
        call: Call,
        ctx: Context,
        question: Annotated[str, msgspec.Meta(max_length=4000)],
        choices: _Choices | None = None,
    ) -> Defer:
        """Store the question.

        Args:
            question: The question, with the context that the person needs to answer it.
            choices: The possible answers. Omit them to accept any text.
        """
        choices = choices or ()
        if not question.strip():
            raise ToolError("question is blank.")
        if len(set(map(normalize_name, choices)) - {""}) < len(choices):
            raise ToolError("choices has a blank or repeated entry.")
        handlers = self._inbox._handlers
        shown_call = evolve(call, input={"question": question, "choices": list(choices)})
        draft = await handlers.build_draft(call, shown_call, ctx, self._defer.timeout, kind="question")
        draft.details.approvers = list(self._approvers)
        row = await handlers.open_request(draft, ctx)
        return evolve(self._defer, timeout=min(max(row.seconds_left, _MIN_TIMEOUT), self._defer.timeout))

    async def _restore_questions(self, ctx: Context) -> None:
        self._inbox._requests.get_routing_store(ctx)
        for call in ctx.session.open_calls if ctx.session else ctx.thread.open_calls:
            if call.name == self._tool_name:
                self._inbox._handlers.hooks.start_hooks(await self._update_question(call, ctx, restore_question), ctx)

    async def _record_answer(self, answered: Answered, ctx: Context) -> None:
        if answered.call.name == self._tool_name and answered.verdict == "result" and answered.delivered is None:
            await self._update_question(answered.call, ctx, partial(record_answer_text, text=answered.text))

    async def _close_question(self, closed: CallClosed, ctx: Context) -> None:
        await self._update_question(closed.call, ctx, close_question)

    async def _update_question(
        self, call: Call, ctx: Context, change: Callable[[Transaction, RequestRow], bool]
    ) -> RequestRow | None:
        requests = self._inbox._requests
        id = self._inbox._handlers.compute_first_id(ctx, call, "question")

        def update_table(tx: Transaction) -> RequestRow | None:
            requests.table.prune_resolved(tx)
            return requests.table.update_row(tx, id, partial(change, tx))

        return await requests.write_row(ctx.store, update_table)
