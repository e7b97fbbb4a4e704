"""Prints a readable transcript of a session."""

import json
import sys
from typing import TextIO

from session_router import Answered, Blocked, Context, Outcome, Router, events

from ._cost import convert_to_cents
from .inert import shortened, visible

_NAME_WIDTH = 12
_CONTINUATION_PREFIX = " " * _NAME_WIDTH + "  | "


class Transcript(Router):
    """Prints messages, tool calls, decisions and outcomes as they occur.

    Args:
        file: The output stream. Defaults to standard output.
        children: Whether to also print the messages and tool calls of subagents, which opens their streams.
        width: The maximum number of characters of a tool's input to print. The number omitted is printed too.
    """

    def __init__(self, file: TextIO | None = None, *, children: bool = False, width: int = 200) -> None:
        super().__init__()
        self._file = file
        self._max_input_length = width
        event_types = (
            events.UserMessage,
            events.UserDefineOutcome,
            events.UserInterrupt,
            events.AgentMessage,
            events.AgentThreadMessageSent,
            events.AgentThreadMessageReceived,
            events.ToolUse,
            events.SessionError,
            events.SpanOutcomeEvaluationEnd,
            events.WorkflowRunCreated,
            events.WorkflowRunStatusEnded,
        )
        register = self.on(*event_types, thread=["primary", "children"]) if children else self.on(*event_types)
        register(self._print_event)
        self.on_answer(self._print_answer)
        self.on_finish(self._print_outcome)

    async def _print_event(self, event: events.Event, ctx: Context) -> None:
        agent = ctx.thread.agent_name or "agent"
        match event:
            case events.UserMessage():
                self._print_entry("user", event.text or "(an attachment)")
            case events.UserDefineOutcome():
                self._print_entry("user", f"wants: {event.description}")
            case events.UserInterrupt():
                self._print_entry("user", f"interrupts {agent}")
            case events.AgentMessage():
                self._print_entry(agent, event.text)
            case events.AgentThreadMessageSent() if ctx.thread.is_primary:
                self._print_entry(agent, f"to {event.to_agent_name or 'a thread'}: {event.text}")
            case events.AgentThreadMessageReceived() if ctx.thread.is_primary:
                self._print_entry(event.from_agent_name or "a thread", f"reports: {event.text}")
            case events.ToolUse():
                arguments = shortened(json.dumps(event.input, ensure_ascii=False), self._max_input_length)
                verb = {"ask": "asks to call", "deny": "is refused"}.get(event.evaluated_permission or "", "calls")
                self._print_entry(agent, f"{verb} {event.name} {arguments}")
            case events.SessionError():
                self._print_entry("server", f"{event.error.type}: {event.error.message}")
            case events.SpanOutcomeEvaluationEnd():
                self._print_entry("grader", f"{event.result}: {event.explanation}")
            case events.WorkflowRunCreated():
                self._print_entry(agent, f"starts the workflow {event.name}")
            case events.WorkflowRunStatusEnded():
                self._print_entry("server", f"the workflow ended: {event.result.type}")

    async def _print_answer(self, answered: Answered, ctx: Context) -> None:
        tool = answered.call.full_name
        if answered.delivered is False:
            self._print_entry("router", f"could not deliver its answer for {tool}")
        elif answered.delivered is None:
            verbs = {"allow": "allows", "deny": "denies", "result": "has run", "error": "has an error for"}
            decider = f" ({answered.by})" if answered.verdict in ("allow", "deny") else ""
            self._print_entry("router", f"{verbs[answered.verdict]} {tool}{decider} {answered.reason}".strip())

    async def _print_outcome(self, outcome: Outcome, ctx: Context) -> None:
        blocked_on = ""
        if isinstance(outcome, Blocked):
            blocked_on = f" on {', '.join(call.full_name for call in outcome.calls)}"
        cost = f", ${convert_to_cents(outcome.usage.list_cost) / 100:.2f} so far" if outcome.usage.list_cost else ""
        self._print_entry("router", f"{type(outcome).__name__}{blocked_on}{cost}")

    def _print_entry(self, speaker: str, text: str) -> None:
        # Continuation lines are prefixed, so that an agent's text cannot imitate a line from another speaker.
        body = _CONTINUATION_PREFIX.join(visible(text, multiline=True).splitlines(keepends=True))
        line = f"{visible(speaker):<{_NAME_WIDTH}}  {body}"
        file = self._file or sys.stdout
        encoding = file.encoding or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
