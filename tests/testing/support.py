"""A plain HTTP client for the simulator, so that these tests do not depend on the router."""

import functools
import inspect
import json
from contextlib import asynccontextmanager

import anyio
import httpx
import trio
import trio.testing

from session_router.testing import Simulator

IDLE = "session.status_idle"
TURN_START_EVENTS = ["status_running", "thread_status_running"]
TURN_END_EVENTS = ["thread_status_idle:end_turn", "status_idle:end_turn"]
INTERRUPT = {"type": "user.interrupt"}
OUTCOME = {
    "type": "user.define_outcome",
    "description": "A poem",
    "rubric": {"type": "text", "content": "Rhymes"},
}


def build_text(content):
    return [{"type": "text", "text": content}]


def build_message(content="Go"):
    return {"type": "user.message", "content": build_text(content)}


def build_allow(call_id):
    return {"type": "user.tool_confirmation", "tool_use_id": call_id, "result": "allow"}


def build_deny(call_id, reason="No"):
    return build_allow(call_id) | {"result": "deny", "deny_message": reason}


def build_result(call_id, content="42"):
    return {"type": "user.custom_tool_result", "custom_tool_use_id": call_id, "content": build_text(content)}


def build_budget(cents):
    return {"type": "limit", "max_list_cost": {"amount": str(cents), "currency": "USD"}}


def filter_by_type(events, event_type):
    return [event for event in events if event["type"] == event_type]


def summarize_events(events):
    """Return each event's type without its prefix, plus any stop reason. Model spans and usage are omitted."""
    return [
        event["type"].split(".")[-1] + (f":{event['stop_reason']['type']}" if "stop_reason" in event else "")
        for event in events
        if not event["type"].startswith(("span.model", "session.usage"))
    ]


def run_with_virtual_clock(function, *args):
    return trio.run(function, *args, clock=trio.testing.MockClock(autojump_threshold=0))


def run_in_simulator(test):
    """Run a test on a virtual clock, with a simulator as its first argument."""

    @functools.wraps(test)
    def run_test(**fixtures):
        async def run_scenario():
            async with Simulator() as sim:
                with anyio.fail_after(10_000):
                    await test(sim, **fixtures)

        run_with_virtual_clock(run_scenario)

    signature = inspect.signature(test)
    run_test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    del run_test.__wrapped__
    return run_test


async def advance_clock():
    """Advance the virtual clock by 30 seconds, so that pending timers fire."""
    await anyio.sleep(30)


def create_http_client(sim, **options):
    defaults = {"transport": sim.transport, "base_url": sim.base_url, "headers": sim.headers, "timeout": None}
    return httpx.AsyncClient(**defaults | options)


class SessionClient:
    """An HTTP client for one session."""

    def __init__(self, sim, session, **options):
        self.session = session
        self.path = f"/v1/sessions/{session.id}"
        self.http = create_http_client(sim, **options)

    async def get(self, suffix="", **params):
        return await self.http.get(self.path + suffix, params=params)

    async def post(self, suffix="", **body):
        return await self.http.post(self.path + suffix, json=body)

    async def send(self, *events):
        return await self.post("/events", events=events)

    async def send_for_status(self, *events):
        return (await self.send(*events)).status_code

    async def send_and_collect(self, *events):
        """Send events, which must be accepted, and return the stored events that follow from them."""
        known_event_ids = {id(event) for event in self.session.history}
        response = await self.send(*events)
        assert response.status_code == 200, response.text
        await advance_clock()
        return [event for event in self.session.history if id(event) not in known_event_ids]

    async def list_all(self, suffix="/events", **params):
        items = []
        while True:
            page = (await self.get(suffix, **params)).json()
            items += page["data"]
            if not page["next_page"]:
                return items
            params["page"] = page["next_page"]

    @asynccontextmanager
    async def open_stream(self, suffix="/events/stream", **params):
        async with self.http.stream("GET", self.path + suffix, params=params) as response:
            reader = StreamReader(response)
            try:
                yield reader
            finally:
                await reader.chunks.aclose()


class StreamReader:
    def __init__(self, response):
        self.response = response
        # Not `aiter_raw`, whose inner generators would be left for the garbage collector.
        self.chunks = aiter(response.stream)
        self.raw = b""
        self.has_ended = False
        self._unparsed = b""

    async def read_events(self):
        """The events of the next chunk."""
        chunk = await anext(self.chunks, b"")
        self.has_ended = not chunk
        self.raw += chunk
        *frames, self._unparsed = (self._unparsed + chunk).split(b"\n\n")
        return [json.loads(frame.partition(b"data: ")[2]) for frame in frames if b"data: " in frame]

    async def read_all(self, seconds=30):
        """Return the events that arrive within `seconds` on the virtual clock. The stream is unusable afterwards."""
        events = []
        with anyio.move_on_after(seconds):
            while not self.has_ended:
                events += await self.read_events()
        return events


def start_session(sim, script=None, **options):
    return SessionClient(sim, sim.session(script, **options))


def build_call_script(*args, results=None, **options):
    """A script that makes one call."""

    async def make_call(agent):
        call_result = await agent.call(*args, **options)
        if results is not None:
            results.append(call_result)

    return make_call


def build_delegate_script(script):
    async def run_primary(agent):
        await agent.say(f"Received {await agent.delegate('helper', script)}")

    return run_primary


async def say_hello(agent):
    await agent.say("Hello there")


async def think_slowly(agent):
    await agent.think(1000)


def get_only_call(session):
    (call,) = session.calls.values()
    return call


def get_only_child(session):
    _, child = session.threads.values()
    return child


async def start_blocked_child(sim, name="lookup", **options):
    client = start_session(sim, build_delegate_script(build_call_script(name, **options)))
    await client.send_and_collect(build_message())
    return client, get_only_call(client.session)


async def collect_streamed_events(client, action, **params):
    async with client.open_stream(**params) as stream:
        await action()
        return await stream.read_all()
