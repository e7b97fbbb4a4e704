"""Stores a router's handlers, its middleware and the routers that it includes."""

import itertools
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from attrs import evolve

from ..errors import WiringError
lazy from .context import Context
lazy from .output_tool import OutputTool
lazy from .reachability import is_shadowed
lazy from .routes import (
    Escalation,
    Handler,
    Middleware,
    Routes,
    ToolHandler,
)
lazy from .signature_checks import check_handler


class Registry:
    """The base class of `Router`, which stores its handlers."""

    def __init__(self) -> None:
        self._entries: list[Handler | Registry] = []
        self._middleware: tuple[Middleware, ...] = ()
        self._tools: dict[str, ToolHandler] = {}  # includes the tools of nested routers
        self._parents: weakref.WeakSet[Registry] = weakref.WeakSet()

    def middleware[F: Middleware](self, function: F) -> F:
        """Register middleware that wraps each observer, approver and tool of this router and its nested routers.

        `await call_next()` runs the handler and returns its result, which middleware cannot change. If it is not
        called, an observer is skipped, an approver denies the call, and a tool returns an error result.

        Args:
            function: `async def middleware(item, ctx, call_next)`.

        Raises:
            WiringError: `function` is not async or has the wrong signature.
        """
        check_handler(function, "middleware", {"item": [], "ctx": [Context], "call_next": []})
        self._middleware += (function,)
        self._propagate_change({})
        return function

    def include(self, *routers: Registry) -> None:
        """Nest routers in this router. Their handlers, including those added later, run at this position in the order.

        Args:
            *routers: The routers to nest.

        Raises:
            WiringError: An argument is not a router, is already included or would form a cycle; a tool name is
                duplicated; or an escalation handler would be unreachable.
        """
        for router in routers:
            if not isinstance(router, Registry):
                raise WiringError(f"include() takes routers, not {router!r}.")
            descendants = set(router._iter_self_and_descendants())
            if self in descendants:
                raise WiringError("A router cannot include itself, directly or through others.")
            if any(
                not descendants.isdisjoint(ancestor._iter_self_and_descendants())
                for ancestor in self._iter_self_and_ancestors()
            ):
                raise WiringError("That router is already included, so its handlers would run twice. Include it once.")
            self._add_entry(router)
            router._parents.add(self)

    def tool_definitions(self) -> list[dict[str, Any]]:
        """Return the definitions of this router's tools, for an agent's `tools` list."""
        for handler in self._routes.tools.values():
            handler.tool.check_session_support()
        return [handler.tool.build_definition() for handler in self._routes.tools.values()]

    @cached_property
    def _routes(self) -> Routes:
        return Routes(list_handlers(self))

    def _add_entry(self, entry: Handler | Registry) -> None:
        if isinstance(entry, Registry):
            tools = entry._tools
        else:
            tools = {entry.tool.name: entry} if isinstance(entry, ToolHandler) else {}
        for router in self._iter_self_and_ancestors():
            for name in tools.keys() & router._tools.keys():
                if any(isinstance(handler.tool, OutputTool) for handler in (router._tools[name], tools[name])):
                    raise WiringError(
                        f"output_type adds the tool {name!r}, and there are two of that name. Give output_type to "
                        "only one of a router and those that it includes, and that name to no other tool."
                    )
                raise WiringError(
                    f"There are two tools named {name!r}: {router._tools[name].name} and {tools[name].name}. "
                    "Rename one, or give it @router.tool(name=...)."
                )
        self._entries.append(entry)
        if isinstance(entry, Escalation | Registry) and (error := self._find_shadowed_escalation()):
            self._entries.pop()
            raise error
        self._propagate_change(tools)

    def _find_shadowed_escalation(self) -> WiringError | None:
        for router in self._iter_self_and_ancestors():
            escalations = [handler for handler in list_handlers(router) if isinstance(handler, Escalation)]
            for earlier, later in itertools.combinations(escalations, 2):
                if is_shadowed(later.filter, earlier.filter):
                    return WiringError(
                        f"The escalation handler {later.name} is unreachable: {earlier.name} comes first and matches "
                        "all of its calls. Include one inbox, or register the handler with the narrower filters first."
                    )
        return None

    def _propagate_change(self, tools: dict[str, ToolHandler]) -> None:
        """Add `tools` to this router and its ancestors, and invalidate their routing tables."""
        for router in self._iter_self_and_ancestors():
            router._tools.update(tools)
            vars(router).pop("_routes", None)

    def _iter_self_and_ancestors(self) -> Iterator[Registry]:
        yield self
        for parent in self._parents:
            yield from parent._iter_self_and_ancestors()

    def _iter_self_and_descendants(self) -> Iterator[Registry]:
        yield self
        for entry in self._entries:
            if isinstance(entry, Registry):
                yield from entry._iter_self_and_descendants()


def get_routes(router: Registry) -> Routes:
    """Return the handlers of `router` and its nested routers, indexed by what they handle."""
    return router._routes


def list_handlers(router: Registry) -> list[Handler]:
    """Return the handlers of `router` and its nested routers in order, each with the middleware that wraps it."""
    handlers: list[Handler] = []
    for entry in router._entries:
        handlers += list_handlers(entry) if isinstance(entry, Registry) else [entry]
    if not router._middleware:
        return handlers
    return [evolve(handler, middleware=router._middleware + handler.middleware) for handler in handlers]


def list_routers(router: Registry) -> list[Registry]:
    """Return `router` and all of its nested routers, in order."""
    return list(router._iter_self_and_descendants())


def add_handler(router: Registry, handler: Handler) -> None:
    """Register a handler that `list_handlers` returned for another router."""
    router._add_entry(handler)
