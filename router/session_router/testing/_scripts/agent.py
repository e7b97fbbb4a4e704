"""The API that scripts and workflow programs use: `Agent`, `Subagent` and `Run`."""

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NoReturn

import anyio

from .._state.calls import BUILTIN_TOOL_USE, CUSTOM_TOOL_USE, MCP_TOOL_USE
from .._state.protocol import JsonObject, build_text_blocks
from .._state.runtime import ChangeNotifier
from .._state.threads import SimThread
from .capabilities import get_roster, resolve_advisor, resolve_child_agent, resolve_permission
from .children import AdvisorRunner, ChildRunner, SubagentRunner
from .thread_runner import Scheduler, ScriptRun
from .tool_uses import BUILTIN_TOOLS, Result, ToolUse, build_permission_fields, build_result
from .workflows import Workflow

type Script = Callable[[Agent], Awaitable[str | None]]
"""Simulates an agent for one turn. Its report is the string that it returns, or else its last message."""

_MAX_SUBAGENTS = 25
_MAX_OPEN_RUNS = 10
# A script can keep a `Subagent` for a later turn, so `Subagent` must look up the current ScriptRun.
_current_script_run: ContextVar[ScriptRun] = ContextVar("current_script_run")


async def _call_script(script: Callable[[Any], Awaitable[object]], handle: Agent | Run) -> object:
    if not inspect.isawaitable(awaitable := script(handle)):
        name = getattr(script, "__name__", script)
        raise TypeError(f"The script {name} is not async. Write it with `async def`, and await each method it calls.")
    return await awaitable


async def run_script(script: Script, message: str, client_events: list[JsonObject], script_run: ScriptRun) -> None:
    _current_script_run.set(script_run)
    return_value = await _call_script(script, Agent(script_run, message, client_events))
    if script_run not in script_run.runner.script_runs:  # The script was cancelled.
        return
    for tool_use in script_run.tool_uses:
        if not tool_use.is_awaited:
            name = tool_use.event["name"]
            raise RuntimeError(f"The script never awaited agent.call({name!r}), so the call was not made. Add `await`.")
    if isinstance(return_value, str):
        script_run.runner.last_text = return_value


async def run_child(
    runner_factory: Callable[..., ChildRunner], script_run: ScriptRun, thread: SimThread, script: Script, message: str
) -> str | None:
    """Run `script` on a child thread while the caller's thread stays running. Return its report, if any."""
    terminated = ChangeNotifier()
    child = runner_factory(script_run.runner.scheduler, thread, terminated.notify_waiters)
    child.assign_task(message, partial(run_script, script, message, []))
    await terminated.wait_until(lambda: child.is_terminated)
    await script_run.wait_for_step()
    return child.last_text if child.has_succeeded else None


class Agent:
    """The argument of a script: controls one thread for one turn.

    Attributes:
        thread: The thread that the script runs on.
        session: The thread's session.
    """

    def __init__(self, script_run: ScriptRun, message: str, client_events: list[JsonObject]) -> None:
        self.message = message
        """The text that started this turn."""
        self.events = client_events
        """The client's events that started this turn, if any did."""
        self.thread = script_run.runner.thread
        self.session = script_run.runner.session
        self._script_run = script_run
        self._runner = script_run.runner
        self._scheduler = script_run.runner.scheduler
        self._runtime = script_run.runner.runtime

    async def say(self, text: str, *, over: float = 0) -> None:
        """Emit an `agent.message`, with one preview delta per word.

        Args:
            text: The message text.
            over: The seconds over which the deltas are spread.
        """
        chunks = re.findall(r"\s*\S+|\s+", text)[: self._runtime.quirks.max_deltas]
        async with self._trace_model_request():
            event_id, send_preview = self._start_preview("agent.message")
            for chunk in chunks:
                delta = {"type": "content_delta", "index": 0, "content": build_text_blocks(chunk)[0]}
                send_preview({"type": "event_delta", "event_id": event_id, "delta": delta})
                if over:
                    await self._script_run.sleep_for(over / len(chunks))
            self._runner.emit_event("agent.message", id=event_id, content=build_text_blocks(text))
            self._runner.last_text = text

    async def think(self, seconds: float = 0) -> None:
        """Stay running, then emit `agent.thinking`.

        Args:
            seconds: How long to stay running.
        """
        async with self._trace_model_request():
            event_id, _ = self._start_preview("agent.thinking")
            await self._script_run.sleep_for(seconds)
            self._runner.emit_event("agent.thinking", id=event_id)

    async def emit(self, event: JsonObject) -> JsonObject:
        """Emit any event on this thread and return it.

        Args:
            event: The event. A missing `id` or `processed_at` is generated.
        """
        await self._script_run.wait_for_step()
        return self.session.emit(event, to=self.thread)

    def call(
        self,
        name: str,
        input: JsonObject | None = None,
        *,
        permission: str | None = "default",
        kind: Literal["builtin", "custom"] | None = None,
        server: str | None = None,
        output: str = "ok",
        is_error: bool = False,
    ) -> ToolUse:
        """Prepare a tool call. Await the returned object to make the call and get its `Result`.

        Args:
            name: The tool's name.
            input: The tool's input.
            permission: The `evaluated_permission`: "allow", "ask", "deny", any other string, or None to omit the field.
                By default the agent's definition determines it.
            kind: "builtin" or "custom". By default a tool is built-in if it has a built-in tool's name.
            server: The name of an MCP server, which makes this an MCP call.
            output: The result text, if the server runs the tool.
            is_error: Whether that result is an error.

        Raises:
            RuntimeError: The agent's `tools` do not include the tool.
        """
        is_custom = not server and (kind == "custom" if kind else name not in BUILTIN_TOOLS)
        default_permission = resolve_permission(self.session, self.thread, name, is_custom=is_custom, server=server)
        if permission == "default":
            permission = default_permission
        event: JsonObject = (
            {"type": MCP_TOOL_USE, "mcp_server_name": server}
            if server
            else {"type": CUSTOM_TOOL_USE if is_custom else BUILTIN_TOOL_USE}
        )
        event |= {"name": name, "input": input or {}, **build_permission_fields(permission)}
        tool_use = ToolUse(event, output, is_error, self.gather)
        self._script_run.tool_uses.append(tool_use)
        return tool_use

    async def gather(self, *uses: ToolUse) -> list[Result]:
        """Make several calls in one model request, and return their results in order.

        Args:
            *uses: Objects returned by `call`.
        """
        await self._issue_calls(uses)
        calls = [use.call for use in uses if use.call]
        await self._script_run.wait_until(lambda: not any(call.open for call in calls))
        self._runner.mark_running()
        return [build_result(call) for call in calls]

    async def start(self, use: ToolUse) -> ToolUse:
        """Make a call without waiting for its result. Await the returned object later.

        Args:
            use: An object returned by `call`.

        Raises:
            RuntimeError: The session was created without `async_tools`.
        """
        if not self.session.async_tools:
            raise RuntimeError("Agent.start needs a session with async_tools=True; use Agent.gather.")
        await self._issue_calls([use])
        return use

    async def spawn(self, name: str, script: Script, message: str = "Go.") -> Subagent:
        """Start a subagent that runs concurrently with this agent.

        Args:
            name: The subagent's name.
            script: The subagent's script.
            message: The message that starts its turn.

        Raises:
            RuntimeError: This is not the primary agent, `multiagent` does not allow the subagent, or the session
                already has 25 subagents.
        """
        await self._wait_for_primary_step("start subagents")
        if len(self._scheduler.subagents) >= _MAX_SUBAGENTS:
            raise RuntimeError(f"A session has at most {_MAX_SUBAGENTS} subagents; use a workflow for more.")
        thread = self.session.create_thread(resolve_child_agent(self.session, "subagents", name))
        child = SubagentRunner(self._scheduler, self.session.announce_thread(thread))
        self._scheduler.subagents[child] = None
        child.assign_task(message, partial(run_script, script, message, []))
        return Subagent(child, script)

    async def delegate(self, name: str, script: Script, message: str = "Go.") -> str | None:
        """Start a subagent and return its report, as `Subagent.report` does.

        Args:
            name: The subagent's name.
            script: The subagent's script.
            message: The message that starts its turn.

        Raises:
            RuntimeError: As for `spawn`.
        """
        return await (await self.spawn(name, script, message)).report()

    async def consult(self, advice: str | Script, *, redacted: bool = False) -> str | None:
        """Consult the advisor. Return its advice, or None if it failed or was interrupted.

        Args:
            advice: The advice, or a script that returns it.
            redacted: Whether events contain a redacted block instead of the advice.

        Raises:
            RuntimeError: This is not the primary agent, or its definition has no advisor.
        """
        await self._wait_for_primary_step("consult the advisor")

        async def give_advice(advisor: Agent) -> str | None:
            await advisor.think()
            return advice if isinstance(advice, str) else await advice(advisor)

        thread = self.session.announce_thread(self.session.create_thread(resolve_advisor(self.session)))
        return await run_child(
            partial(AdvisorRunner, redacted=redacted), self._script_run, thread, give_advice, self.message
        )

    async def workflow(
        self,
        name: str,
        program: Callable[[Run], Awaitable[object]],
        *,
        phases: Sequence[str] = (),
        lifetime: float | None = None,
        wait: bool = True,
    ) -> str | None:
        """Start a workflow run.

        Args:
            name: The run's name.
            program: An async function that receives the `Run`.
            phases: The phase names that `workflow_run.created` declares.
            lifetime: Seconds after which the run fails with `timeout_error`.
            wait: Whether to wait for the run to end.

        Returns:
            "completed", "stopped" or "error"; None if `wait` is false; "refused" if ten runs are already open.

        Raises:
            RuntimeError: This is not the primary agent, or `multiagent` does not enable workflows.
        """
        await self._wait_for_primary_step("start workflows")
        get_roster(self.session, "workflows")  # raises if workflows are disabled
        if len(self._scheduler.open_workflows) >= _MAX_OPEN_RUNS:
            error = {"type": "max_workflow_runs_error", "message": "Too many runs are open."}
            self._runner.emit_event("workflow_run.error", workflow_run_id=None, error=error)
            return "refused"
        workflow = Workflow(self._scheduler, name, phases)
        workflow.start_program(partial(_call_script, program, Run(workflow, self._scheduler)))
        if lifetime is not None:
            self._runtime.call_later(
                lifetime, partial(workflow.fail_run, "timeout_error", "The run outlived its lifetime.")
            )
        if wait:
            await self._script_run.wait_until(lambda: workflow.result)
        return workflow.result

    async def stop_workflows(self) -> None:
        """Stop every open workflow run.

        Raises:
            RuntimeError: This is not the primary agent.
        """
        await self._wait_for_primary_step("stop workflows")
        for workflow in list(self._scheduler.open_workflows):
            workflow.end_run({"type": "stopped"})

    async def spend(self, cents: int) -> None:
        """Make a model request with a cost. Once the budget is reached, each thread pauses before its next action.

        Args:
            cents: The cost.
        """
        async with self._trace_model_request():
            self.thread.usage.cents += cents
            self.session.usage.cents += cents

    async def retry(self, error: str = "model_overloaded_error", *, after: float = 0, **fields: object) -> None:
        """Emit a `session.error` that the server retries, then continue.

        Args:
            error: The error's `type`.
            after: Seconds until the retry.
            **fields: Other fields of the error.
        """
        await self._emit_error(error, "retrying", fields)
        self._runner.set_status("rescheduled")
        if all(runner is self._runner for runner in self._scheduler.running_runners):
            self.session.emit({"type": "session.status_rescheduled"})
        await self._script_run.sleep_for(after)
        await self._script_run.wait_for_step()

    async def fail(self, error: str = "unknown_error", *, terminal: bool = False, **fields: object) -> NoReturn:
        """End the turn with a `session.error`. The script is cancelled.

        Args:
            error: The error's `type`.
            terminal: Whether the error also terminates the session.
            **fields: Other fields of the error.
        """
        await self._emit_error(error, "terminal" if terminal else "exhausted", fields)
        if terminal:
            self._scheduler.terminate_session()
        else:
            is_bare_failure = (
                self._runtime.quirks.bare_failures and error == "billing_error" and not self.thread.parent_id
            )
            self._runner.fail_turn("retries_exhausted", silently=is_bare_failure)
        await _wait_for_cancellation()

    async def refuse(self, category: str | None = None, explanation: str | None = None) -> NoReturn:
        """End the turn with the stop reason `refusal`. The script is cancelled.

        Args:
            category: The `category` in `stop_details`.
            explanation: The `explanation` in `stop_details`.
        """
        await self._script_run.wait_for_step()
        self._runner.abort_turn("The response was refused.")
        self._runner.fail_turn("refusal", {"type": "refusal", "category": category, "explanation": explanation})
        await _wait_for_cancellation()

    async def _emit_error(self, error_type: str, retry_status: str, fields: JsonObject) -> None:
        error = {
            "type": error_type,
            "message": f"Simulated {error_type}.",
            "retry_status": {"type": retry_status},
            **fields,
        }
        event = await self.emit({"type": "session.error", "error": error})
        if self.thread.parent_id and self._runtime.quirks.copy_child_errors:
            self.session.emit(event)

    async def _wait_for_primary_step(self, action: str) -> None:
        if self.thread.parent_id:
            raise RuntimeError(f"Only the primary agent can {action}.")
        await self._script_run.wait_for_step()

    async def _issue_calls(self, uses: Sequence[ToolUse]) -> None:
        for use in uses:
            use.is_awaited = True
        if new_uses := [use for use in uses if use.call is None]:
            async with self._trace_model_request():
                for use in new_uses:
                    use.call = self._runner.issue_call(use.event, use.output, use.is_error)
            self._runner.mark_running()

    def _start_preview(self, event_type: str) -> tuple[str, Callable[[JsonObject], None]]:
        # A stream that opens during a preview receives none of its deltas.
        preview_streams = [stream for stream in self.thread.streams if event_type in stream.previews]

        def send_preview(frame: JsonObject) -> None:
            for stream in preview_streams:
                stream.send(frame)

        event_id = self._runtime.generate_id("sevt")
        send_preview({"type": "event_start", "event": {"type": event_type, "id": event_id}})
        return event_id, send_preview

    @asynccontextmanager
    async def _trace_model_request(self) -> AsyncIterator[None]:
        await self._script_run.wait_for_step()
        self._script_run.request_id = self._runner.emit_event("span.model_request_start")["id"]
        yield
        self._script_run.end_request(is_error=False)


class Subagent:
    """A handle to a subagent, returned by `Agent.spawn`.

    Attributes:
        thread: The subagent's thread.
    """

    def __init__(self, child: SubagentRunner, script: Script) -> None:
        self.thread = child.thread
        self._child = child
        self._script = script

    async def report(self) -> str | None:
        """Go idle until the subagent reports. Return None if it failed, or was interrupted or archived.

        An interrupted or archived subagent does not wake the primary agent, so this then returns only when a message or
        another report arrives.
        """
        await _current_script_run.get().wait_until(lambda: not self._child.is_report_pending)
        return self._child.report

    async def send(self, message: str) -> None:
        """Run the subagent's script again, unless its thread has terminated.

        Args:
            message: The message that starts its turn.
        """
        await _current_script_run.get().wait_for_step()
        if self._child.is_terminated:
            self._child.report = None
        else:
            self._child.assign_task(message, partial(run_script, self._script, message, []))


class Run:
    """The argument of a workflow program: controls one workflow run.

    Attributes:
        id: The run id.
    """

    def __init__(self, workflow: Workflow, scheduler: Scheduler) -> None:
        self.id = workflow.id
        self._workflow = workflow
        self._scheduler = scheduler
        self._session = scheduler.session

    @asynccontextmanager
    async def phase(self, name: str) -> AsyncIterator[None]:
        """Emit a phase's start and end events around the block.

        Args:
            name: The phase's name.
        """
        await self._workflow.wait_for_step()
        start_id = self._workflow.start_phase(name)
        yield
        self._workflow.end_phase(start_id)

    async def agents(self, script: Script, *prompts: str, name: str = "worker") -> list[str | None]:
        """Run a script concurrently on one new thread per prompt.

        Args:
            script: The script of each thread.
            *prompts: The message that starts each thread.
            name: The name of the threads' agent.

        Returns:
            The report of each thread, or None for one that failed.

        Raises:
            RuntimeError: `multiagent` does not allow an agent with this name.
        """
        workflow = self._workflow
        session = self._session
        await workflow.wait_for_step()
        agent = resolve_child_agent(session, "workflows", name)
        unfinished_thread_ids: set[str] = set()

        def start_worker(prompt: str) -> ChildRunner:
            def remove_worker() -> None:
                del workflow.workers[worker]
                unfinished_thread_ids.remove(worker.thread.id)
                workflow.changed.notify_waiters()

            thread = session.announce_thread(session.create_thread(agent, run_id=workflow.id))
            worker = ChildRunner(self._scheduler, thread, remove_worker)
            workflow.workers[worker] = None
            unfinished_thread_ids.add(worker.thread.id)
            worker.assign_task(prompt, partial(run_script, script, prompt, []))
            return worker

        workers = [start_worker(prompt) for prompt in prompts]
        await workflow.changed.wait_until(lambda: not unfinished_thread_ids)
        return [worker.last_text if worker.has_succeeded else None for worker in workers]

    async def pause(self, seconds: float | None = None) -> None:
        """Pause the run until the next user message.

        Args:
            seconds: The maximum duration of the pause, or None for no limit.
        """
        workflow = self._workflow
        await workflow.wait_for_step()
        workflow.pause_run()
        self._scheduler.sync_status()
        with anyio.move_on_after(seconds):
            await workflow.changed.wait_until(lambda: not workflow.is_paused)
        workflow.resume_run()

    async def fail(self, error: str = "program_error", message: str = "The program failed.") -> NoReturn:
        """End the run with an error. The program is cancelled.

        Args:
            error: The error's `type`.
            message: The error's message.
        """
        await self._workflow.wait_for_step()
        self._workflow.fail_run(error, message)
        await _wait_for_cancellation()


async def _wait_for_cancellation() -> NoReturn:
    while True:
        await anyio.sleep_forever()
