"""Filters that select the events and calls that a handler receives."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, Self, TypedDict

from attrs import evolve, field, frozen

from .._core.calls import Call
from .._core.threads import Thread
from ..errors import WiringError
from .context import Context
from .event_selectors import Names, is_thread_selected, parse_names, parse_thread_selector
from .signature_checks import accepts_argument_count, format_suggestion, is_async

BUILT_IN_TOOLS = frozenset({"bash", "edit", "read", "write", "glob", "grep", "web_fetch", "web_search"})
_BUILT_IN_BY_POLICY_NAME = {name.title().replace("_", ""): name for name in BUILT_IN_TOOLS}
_INVALID_PREDICATE_MESSAGE = "when= must be a plain function, not async, such as `lambda event, ctx: ...`."


class Where(TypedDict, total=False):
    """The filters that decorators accept. A handler runs only if all of its filters match.

    Names match exactly, and a collection of names matches any of them.
    """

    thread: Names
    """`"primary"`, `"children"` or a thread's id. Default: every thread."""
    agent: Names
    """The name of the thread's agent. Default: every agent."""
    run: Names | bool
    """A workflow run's id or name, True for any run, or False for no run. Default: both inside and outside runs."""
    tool: Names
    """A tool's name or `mcp__server__tool`, for calls and their answers. Default: no restriction by tool."""
    when: Callable[[Any, Context], object]
    """A synchronous predicate that takes the event, thread change or call, and the `Context`. Default: no predicate."""


@frozen
class Filter:
    threads: frozenset[str] | None = None
    agents: frozenset[str] | None = None
    runs: frozenset[str] | bool | None = None
    tools: frozenset[str] | None = None
    when: Callable[[Any, Context], object] | None = None
    is_empty: bool = field(init=False)

    @is_empty.default
    def _has_no_condition(self) -> bool:
        return all(condition is None for condition in (self.threads, self.agents, self.runs, self.tools, self.when))

    @classmethod
    def parse_options(cls, where: Where) -> Self:
        valid_keys = Where.__annotations__
        for key in where.keys() - valid_keys.keys():
            raise WiringError(
                f"There is no filter {key!r}.{format_suggestion(key, valid_keys)} Use {', '.join(valid_keys)}."
            )
        when = where.get("when")
        run = where.get("run")
        if when is not None and (not callable(when) or is_async(when) or not accepts_argument_count(when, 2)):
            raise WiringError(_INVALID_PREDICATE_MESSAGE)
        threads = parse_thread_selector(where.get("thread"))
        runs = run if isinstance(run, bool) else parse_names("run", run)
        tools = parse_names("tool", where.get("tool"))
        for tool in tools or ():
            if not re.fullmatch(r"mcp__.+__[^(),]+|(?!mcp__)[^\s():,]+", tool):
                raise WiringError(
                    f"tool={tool!r} is not a tool's name. Pass one name, such as 'bash' or 'mcp__server__tool', or a "
                    "list of names. For patterns or a whole MCP server, use when= or a Policy."
                )
        return cls(threads, parse_names("agent", where.get("agent")), runs, tools, when)

    def resolve_policy_names(self, custom_tools: Collection[str]) -> Self:
        """Replace policy-style names, such as `Bash`, with built-in tool names, except those in `custom_tools`."""
        if not self.tools:
            return self
        tools = (tool if tool in custom_tools else _BUILT_IN_BY_POLICY_NAME.get(tool, tool) for tool in self.tools)
        return evolve(self, tools=frozenset(tools))

    @property
    def has_child_selector(self) -> bool:
        return bool(self.agents or self.runs or (self.threads and self.threads != {"primary"}))

    def matches_context(self, ctx: Context, run_id: str | None) -> bool:
        """Whether the `thread`, `agent` and `run` filters match."""
        thread = ctx.thread
        if self.threads is not None and not is_thread_selected(self.threads, thread):
            return False
        if self.agents is not None and thread.agent_name not in self.agents:
            return False
        if self.runs is None:
            return True
        if isinstance(self.runs, bool):
            return self.runs == bool(run_id)
        run = ctx.session.runs.get(run_id) if run_id else None  # a conversation has no session
        return run_id in self.runs or (run is not None and run.name in self.runs)

    def matches_predicate(self, item: object, ctx: Context) -> bool:
        """Whether the `when` predicate matches. It is user code, and may raise any exception."""
        if self.when is None:
            return True
        result = self.when(item, ctx)
        if inspect.iscoroutine(result):  # a coroutine is truthy, so an approver would match every call
            result.close()
            raise WiringError(_INVALID_PREDICATE_MESSAGE)
        return bool(result)

    def matches_call(self, call: Call, ctx: Context) -> bool:
        return (
            self.matches_context(ctx, ctx.thread.run_id)
            and self.matches_tool(call.name, call.full_name)
            and self.matches_predicate(call, ctx)
        )

    def matches_thread(self, thread: Thread) -> bool:
        return is_thread_selected(self.threads, thread)

    def matches_tool(self, name: str, full_name: str) -> bool:
        # A filter for the built-in `read` must not match an MCP tool with the same name.
        return self.tools is None or full_name in self.tools or (name in self.tools and name not in BUILT_IN_TOOLS)
