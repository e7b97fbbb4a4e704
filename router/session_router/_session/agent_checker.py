"""Runs the router's agent and session checks whenever what they check changes."""

import copy
from typing import Any

from .._core.ordering import MIN_SORT_KEY
from .._handler_api.reachability import iter_subagents
from .._handler_api.routes import Routes
from .._logging import describe_error
from .runtime import SessionRuntime


class AgentChecker:
    def __init__(self, runtime: SessionRuntime) -> None:
        self._runtime = runtime
        self._checked_agent: dict[str, Any] | None = None
        self._checked_routes: Routes | None = None
        self._checked_metadata: dict[str, str] = {}
        self._error: Exception | None = None
        self._reported_error_text = ""

    async def check_initial_agent(self) -> None:
        """Run the checks. A failure is raised if the session has had no work yet, and is otherwise reported."""
        self._checked_metadata = self._runtime.state.labels.metadata
        self._run_agent_checks()
        error = self._error or await self.run_session_checks()
        if error and not self._runtime.state.turn.has_started:
            raise error
        self._report_error(error)

    def check_updated_agent(self) -> None:
        """Run the checks again if the agent, the metadata or the router has changed."""
        runtime = self._runtime
        if self._checked_routes is None:
            return
        routes = runtime.routes
        has_changed = routes is not self._checked_routes or (
            self._checked_agent is not runtime.state.agent.value and self._checked_agent != runtime.state.agent.value
        )
        self._checked_agent = runtime.state.agent.value
        if has_changed:
            self._run_agent_checks()
        if routes.session_checks and (has_changed or self._checked_metadata != runtime.state.labels.metadata):
            self._checked_metadata = runtime.state.labels.metadata
            runtime.spawn_task(self._report_session_checks)
        elif has_changed:
            self._report_error(self._error)

    def raise_if_failed(self) -> None:
        """Raise the error of the agent check that the current configuration fails, if any."""
        self.check_updated_agent()
        if self._error:
            raise self._error

    async def run_session_checks(self) -> Exception | None:
        """Return the first failure. It is not cached, because a check may depend on the application's state."""
        runtime = self._runtime
        if runtime.routes.session_checks:
            try:
                await runtime.run_session_checks(self._get_agent(), runtime.state.threads.primary)
            except Exception as error:
                return error
        return None

    async def _report_session_checks(self) -> None:
        self._report_error(self._error or await self.run_session_checks())

    def _run_agent_checks(self) -> None:
        self._checked_agent = self._runtime.state.agent.value
        self._checked_routes = self._runtime.routes
        self._error = None
        try:
            if checks := self._checked_routes.agent_checks:
                agent = self._get_agent()
                for check in checks:
                    check.function(agent)
        except Exception as error:
            self._error = error

    def _get_agent(self) -> dict[str, Any]:
        agent = self._runtime.state.agent
        is_updated = agent.sort_key != MIN_SORT_KEY  # an update may not reach the copies
        return agent.value or {} if is_updated else _apply_overrides_to_copies(agent.value or {})

    def _report_error(self, error: Exception | None) -> None:
        runtime = self._runtime
        if error and repr(error) != self._reported_error_text:
            runtime.log.error("agent check failed; messages will not be sent", **describe_error(error))
            runtime.spawn_task(runtime.report_error, error, runtime.create_context(runtime.state.threads.primary))
        self._reported_error_text = repr(error)


def _apply_overrides_to_copies(agent: dict[str, Any]) -> dict[str, Any]:
    """A roster's copy of the agent has the tools that the session was created with, but may list the stored ones."""
    agent = agent | {"multiagent": copy.deepcopy(agent["multiagent"])} if agent.get("multiagent") else agent
    for member in iter_subagents(agent):
        if "id" in member and (member["id"], member.get("version")) == (agent.get("id"), agent.get("version")):
            member["tools"] = agent.get("tools")
    return agent
