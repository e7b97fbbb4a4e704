"""`Simulator`, the entry point of `session_router.testing`."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any, Self

import anyio
import httpx

from .._tasks import handler_error_listener
from ._scripts.agent import Script
from ._scripts.playback import PlaybackDriver, find_primary_id
from ._scripts.primary_runner import Grader
from ._server.endpoints import Endpoints
from ._server.gateway import BETA, VERSIONS, Gateway
from ._server.schemas import CREATE_AGENT, CREATE_SESSION
from ._server.transport import Transport
from ._state.catalog import DEFAULT_MODEL, RESTRICTING_FIELDS
from ._state.failures import FailureCollector
from ._state.protocol import HttpError, JsonObject, Request
from ._state.quirks import Quirks
from ._state.runtime import SimRuntime, unwrap_first_exception
from ._state.session import SimSession
from ._state.streams import Stream
from ._state.validation import validate_json
lazy from .._http.client import Client


class Simulator(anyio.AsyncContextManagerMixin):
    """A simulated Managed Agents server. Use it as `async with Simulator() as sim`.

    Args:
        quirks: The server's behaviour where the protocol allows several. Defaults to `Quirks()`.
        seed: The seed for ids, random delays and `faults.chaos`.
        api_key: The only API key to accept. With None, any credential is accepted.
        fail_fast: If true, an exception in a script or a failed assertion in a router's handler cancels the block and
            is raised from it. If false, it is raised when the block ends, and a script's exception terminates its
            session.
        enforce_definitions: If false, scripts can use tools, subagents, workflows and an advisor that their agent's
            definition does not have.
        latency: The network's round-trip time in seconds. Half passes before a request arrives, and half before its
            response does. The events of an open stream are not delayed.
    """

    base_url = "http://simulator.invalid"
    """The address to give a client that uses `transport`."""

    def __init__(
        self,
        *,
        quirks: Quirks | None = None,
        seed: int = 0,
        api_key: str | None = None,
        fail_fast: bool = True,
        enforce_definitions: bool = True,
        latency: float = 0,
    ) -> None:
        self._failure_collector = FailureCollector(fail_fast=fail_fast)
        self._runtime = SimRuntime(quirks or Quirks(), seed, self._failure_collector)
        self._endpoints = Endpoints(self._runtime, enforce_definitions=enforce_definitions)
        self._gateway = Gateway(self._endpoints, api_key, latency)
        self.handler_errors: list[Exception] = self._failure_collector.handler_errors
        """Every exception that a router caught from an observer, approver, tool or hook inside the block."""
        self.transport: httpx.AsyncBaseTransport = Transport(self._gateway)
        """An in-process transport for any httpx client."""
        self.faults = self._endpoints.faults
        """Injects network and server faults."""
        self.messages = self._endpoints.messages
        """The Messages API, with its message threads."""
        self.sessions: Mapping[str, SimSession] = self._endpoints.sessions
        """Every session, by id."""
        self.requests: list[Request] = self._gateway.requests
        """Every request so far, in order of arrival."""

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with unwrap_first_exception(), handler_error_listener.set(self._failure_collector.record_handler_error):
            async with anyio.create_task_group() as tasks:
                self._runtime.start_timers(tasks)
                try:
                    yield self
                finally:
                    self.faults.cut_streams("reset")
                    self._runtime.stop_tasks()
        if self._failure_collector.failures:
            raise self._failure_collector.failures[0]

    @property
    def quirks(self) -> Quirks:
        """The server's current quirks. They can be replaced at any time."""
        return self._runtime.quirks

    @quirks.setter
    def quirks(self, quirks: Quirks) -> None:
        self._runtime.quirks = quirks

    @property
    def now(self) -> float:
        """Seconds since the simulator started."""
        return self._runtime.get_time()

    @property
    def headers(self) -> dict[str, str]:
        """The headers that a plain HTTP client must send."""
        return {
            "authorization": f"Bearer {self._api_key}",
            "anthropic-version": VERSIONS[0],
            "anthropic-beta": BETA,
        }

    @property
    def streams(self) -> list[Stream]:
        """The streams that are open."""
        return list(self._endpoints.streams)

    @property
    def refusals(self) -> list[Request]:
        """The requests that returned a 4xx status, except those failed by `faults.fail` or `faults.chaos`."""
        return [
            request
            for request in self.requests
            if request.status and 400 <= request.status < 500 and not request.injected
        ]

    @property
    def posts(self) -> list[list[JsonObject]]:
        """The events of each send request, whether or not it was accepted."""
        return [request.events for request in self.requests if request.events]

    def count_reads(self, since: float = 0) -> int:
        """Count the requests that use the organization's read limit: retrievals, list pages and streams.

        Args:
            since: Count only requests that arrived at this value of `now` or later.
        """
        return sum(request.method == "GET" and request.time >= since for request in self.requests)

    def advance_timestamps(self, seconds: float) -> None:
        """Make the existing events older, by adding an offset to all later timestamps. `now` does not change.

        Args:
            seconds: The offset to add.

        Raises:
            ValueError: `seconds` is negative.
        """
        if not seconds >= 0:
            raise ValueError(f"seconds must be at least 0, got {seconds!r}.")
        self._runtime.advance_timestamps(seconds)

    def client(self, **options: Any) -> Client:
        """Create a client that uses the in-process transport.

        Args:
            **options: Keyword arguments of `Client`. They override the simulator's defaults.
        """
        defaults: JsonObject = {
            "api_key": self._api_key,
            "base_url": self.base_url,
            "transport": self.transport,
            "trust_env": False,
        }
        return Client(**defaults | options)

    @asynccontextmanager
    async def serve(self, port: int = 0) -> AsyncIterator[str]:
        """Listen on a loopback port for the duration of the block. Requires a real clock.

        Args:
            port: The TCP port, or 0 for any free port.

        Yields:
            The base URL.

        Raises:
            ImportError: The `server` extra is not installed.
        """
        from ._server.loopback import serve_on_loopback  # Raises ImportError without the `server` extra.

        async with serve_on_loopback(self._gateway, port) as base_url:
            yield base_url

    def expect_failed_assertions(self) -> AbstractContextManager[list[BaseException]]:
        """Collect the assertions that fail in handlers during a `with` block, instead of raising them.

        Returns:
            A context manager that yields the list of failures.

        Raises:
            AssertionError: No assertion failed by the end of the block.
        """
        return self._failure_collector.expect_failed_assertions()

    def agent(self, script: Script, *, name: str = "lead", grader: Grader = ("satisfied",), **fields: Any) -> str:
        """Create an agent whose sessions run `script`, and return its id.

        An agent that is created over HTTP runs the latest script registered with its name, or else the one registered
        with `name="*"`.

        Args:
            script: Runs once for each message or outcome.
            name: The agent's name.
            grader: The verdict of each evaluation of an outcome, or a script that returns the verdict.
            **fields: Other fields of the agent, such as `tools` and `multiagent`.

        Raises:
            ValueError: The API would reject `fields`.
        """
        agent_id = self._create_agent(name, fields)
        self._endpoints.register_script(agent_id, script, grader)
        self._endpoints.register_script(name, script, grader)
        return agent_id

    def environment(self, *, self_hosted: bool = False) -> str:
        """Create an environment and return its id.

        Args:
            self_hosted: Whether a worker, and not the server, runs the built-in tools.
        """
        config = {"type": "self_hosted" if self_hosted else "cloud"}
        return str(self._endpoints.catalog.create_environment({"name": "simulated", "config": config})["id"])

    def session(
        self,
        script: Script | None = None,
        *,
        name: str = "lead",
        grader: Grader = ("satisfied",),
        budget: int | None = None,
        async_tools: bool = False,
        self_hosted: bool = False,
        tools: Sequence[JsonObject] | None = None,
        multiagent: JsonObject | None = None,
        id: str | None = None,
        **fields: Any,
    ) -> SimSession:
        """Create a session.

        Args:
            script: Runs once for each message or outcome. With None, use `SimSession.emit` to produce events.
            name: The agent's name.
            grader: The verdict of each evaluation of an outcome, or a script that returns the verdict.
            budget: The maximum cost, in cents.
            async_tools: Whether agents can continue while their calls are open.
            self_hosted: Whether a worker, and not the server, runs the built-in tools.
            tools: The agent's tools. If given, the script can call only these.
            multiagent: The agent's `multiagent` setting. If given, it restricts the script.
            id: The session's id. By default one is generated.
            **fields: Other fields of the session, such as `title` and `metadata`.

        Raises:
            ValueError: The API would reject the arguments, `agent` is combined with `tools` or `multiagent`, or
                `environment_id` is combined with `self_hosted`.
        """
        if budget is not None:
            fields["budget"] = {"type": "limit", "max_list_cost": {"amount": str(budget), "currency": "USD"}}
        if async_tools:
            fields["async_tools"] = {"type": "enabled"}
        definition = {
            key: value for key, value in {"tools": tools, "multiagent": multiagent}.items() if value is not None
        }
        if "agent" in fields and definition:
            raise ValueError("tools= and multiagent= define a new agent, so they cannot be combined with agent=.")
        if "environment_id" in fields and self_hosted:
            raise ValueError("self_hosted= defines a new environment, so it cannot be combined with environment_id=.")
        body = {
            "agent": fields.get("agent") or self._create_agent(name, definition),
            "environment_id": self.environment(self_hosted=self_hosted),
            **fields,
        }
        if script and "agent" not in fields:
            self._endpoints.register_script(body["agent"], script, grader)
        with _convert_http_error():
            validate_json(body, CREATE_SESSION, "session")
            return self._endpoints.start_session(
                body, lambda agent: (script, grader) if script else self._endpoints.scripts.get(agent["id"]), id
            )

    def play(
        self,
        events: Sequence[JsonObject],
        *,
        children: Mapping[str, Sequence[JsonObject]] | None = None,
        live: bool = True,
    ) -> SimSession:
        """Create a session that replays a recording, and sets `played` when the recording ends.

        Playback pauses at each user event until a client sends an event of that type for the same call.

        Args:
            events: The recorded events of the primary thread.
            children: The recorded events of child threads, by thread id.
            live: If false, the whole recording is stored as history immediately.
        """
        body = {"agent": self._create_agent("recorded", {}), "environment_id": self.environment()}
        session = self._endpoints.add_session(body, find_primary_id(events))
        playback = PlaybackDriver(session, events, children or {})
        session.set_driver(playback)
        if live:
            self._runtime.spawn_task(playback.play_recording)
        else:
            playback.load_recording()
        return session

    async def until[T](self, condition: Callable[[], T | None], *, timeout: float | None = 60) -> T:
        """Wait until `condition` returns a truthy value, and return that value.

        Args:
            condition: Called after each change of the simulator's state.
            timeout: The maximum wait in seconds, or None for no limit.

        Raises:
            TimeoutError: The condition is still false after `timeout` seconds.
        """
        with anyio.fail_after(timeout):
            while not (value := condition()):
                await self._runtime.changed.wait_for_change()
        return value

    @property
    def _api_key(self) -> str:
        return self._gateway.api_key or "simulated-key"

    def _create_agent(self, name: str, fields: JsonObject) -> str:
        body = {"name": name, "model": DEFAULT_MODEL, **fields}
        with _convert_http_error():
            validate_json(body, CREATE_AGENT, "agent")
            server_names = {
                tool["mcp_server_name"]: None for tool in body.get("tools", ()) if "mcp_server_name" in tool
            }
            servers = [
                {"type": "url", "name": server_name, "url": f"{self.base_url}/mcp"} for server_name in server_names
            ]
            return str(self._endpoints.catalog.create_agent({"mcp_servers": servers} | body, RESTRICTING_FIELDS)["id"])


@contextmanager
def _convert_http_error() -> Iterator[None]:
    try:
        yield
    except HttpError as error:
        raise ValueError(f"The API would refuse these arguments: {error}.") from None
