"""The official SDK, with its defaults and in its fastest configurations. It tracks no state and stores nothing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import anthropic
import httpx2
from attrs import frozen

from ..trial import API_KEY, Trial, check_requirement
from ..workloads import USER_MESSAGE, JsonObject, build_confirmation
from . import ClientOperations

type SendEvents = Callable[[list[Any]], Awaitable[object]]


@frozen
class SdkSide:
    name: str = "SDK"
    uses_aiohttp: bool = False
    batches_answers: bool = False
    """A second task sends all queued answers in one request."""
    uses_second_client: bool = False
    """POST requests use a separate client with the default configuration."""
    raises_connection_limit: bool = False

    import_statement = "from anthropic import AsyncAnthropic"

    async def process_stream(self, trial: Trial) -> None:
        async with (
            self._open_api(trial) as (events_api, send_events),
            await events_api.stream(trial.session_id) as stream,
        ):
            answer_queue: asyncio.Queue[JsonObject] = asyncio.Queue()
            batch_task = asyncio.create_task(_send_batches(answer_queue, send_events))
            trial.start_timer()
            await send_events([USER_MESSAGE])
            async for event in stream:
                trial.record_event(event.id)
                if event.type == "agent.tool_use" and event.evaluated_permission == "ask":
                    if self.batches_answers:
                        answer_queue.put_nowait(build_confirmation(event.id))
                    else:
                        await send_events([build_confirmation(event.id)])
                if trial.completed.is_set():
                    break
            await answer_queue.join()
            batch_task.cancel()

    async def read_history(self, trial: Trial) -> None:
        trial.start_timer()
        async with self._open_api(trial) as (events_api, _), await events_api.stream(trial.session_id):
            async for event in events_api.list(trial.session_id, limit=1000):
                trial.record_event(event.id)

    @contextlib.asynccontextmanager
    async def open_client(self, trial: Trial) -> AsyncIterator[ClientOperations]:
        @contextlib.asynccontextmanager
        async def open_stream(session_id: str) -> AsyncIterator[None]:
            async with await events_api.stream(session_id):
                yield

        async with self._open_api(trial) as (events_api, send_events):
            yield ClientOperations(open_stream, partial(send_events, [USER_MESSAGE]))

    @contextlib.asynccontextmanager
    async def _open_api(self, trial: Trial) -> AsyncIterator[tuple[Any, SendEvents]]:
        """Yield the SDK's events resource, and a function that sends events to the trial's session."""
        http_options: JsonObject = {}
        if self.raises_connection_limit:
            http_options["limits"] = httpx2.Limits(max_connections=100_000, max_keepalive_connections=100)
        http_client = None
        if self.uses_aiohttp:
            http_client = anthropic.DefaultAioHttpClient(**http_options)
        elif http_options:
            http_client = anthropic.DefaultAsyncHttpxClient(**http_options)
        create_client = partial(anthropic.AsyncAnthropic, api_key=API_KEY, base_url=trial.url)
        async with (
            create_client(http_client=http_client) as client,
            create_client() if self.uses_second_client else contextlib.nullcontext(client) as post_client,
        ):
            post_api = post_client.beta.sessions.events
            yield client.beta.sessions.events, lambda events: post_api.send(trial.session_id, events=events)


@frozen
class ToolRunnerSide(SdkSide):
    """Answers custom calls with the SDK's tool runner, which yields its calls and no other events."""

    is_concurrent: bool = False

    async def process_stream(self, trial: Trial) -> None:
        @anthropic.beta_async_tool
        async def lookup_order(order_id: str) -> str:
            """Look an order up by its id."""
            return order_id

        trial.expected_ids = trial.call_ids
        options = {"max_concurrent_calls": None} if self.is_concurrent else {}
        async with self._open_api(trial) as (events_api, send_events):
            trial.start_timer()
            await send_events([USER_MESSAGE])
            runner = events_api.tool_runner(trial.session_id, tools=[lookup_order], **options)
            async with contextlib.aclosing(aiter(runner)) as calls:
                async for call in calls:
                    check_requirement(call.posted, "post a tool result")
                    trial.record_event(call.tool_use_id)
                    if trial.completed.is_set():
                        break


async def _send_batches(answer_queue: asyncio.Queue[JsonObject], send_events: SendEvents) -> None:
    while True:
        batch = [await answer_queue.get()]
        while not answer_queue.empty():
            batch.append(answer_queue.get_nowait())
        await send_events(batch)
        for _ in batch:
            answer_queue.task_done()
