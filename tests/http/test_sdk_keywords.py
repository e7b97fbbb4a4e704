"""The SDK's keywords give the request that the SDK itself sends."""

import datetime
import json
import operator

import anthropic
import httpx2
import pytest

from .support import KEY, MESSAGE, MockServer

pytestmark = pytest.mark.anyio

TIME = datetime.datetime(2027, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
TIME_FILTERS = {f"created_at_{bound}": TIME for bound in ("gt", "gte", "lt", "lte")}
COMMON_KEYWORDS = {
    "betas": ["beta-1"],
    "workspace_id": "wrkspc_1",
    "extra_headers": {"X-Trace": "1"},
    "extra_query": {"tags": ["a", "b"], "range": {"min": 1}},
    "timeout": 5,
}
SESSION = {"session_id": "s"}
THREAD = {"session_id": "s", "thread_id": "t"}
CALLS = [
    ("create_session", "sessions.create", {"agent": "a", "environment_id": "e", "extra_body": {"new": 1}}),
    ("get_session", "sessions.retrieve", SESSION),
    ("update_session", "sessions.update", SESSION | {"title": None, "budget": anthropic.omit}),
    ("list_sessions", "sessions.list", TIME_FILTERS | {"statuses": ("idle", "running"), "include_archived": True}),
    ("list_sessions", "sessions.list", {"agent_id": anthropic.NOT_GIVEN, "limit": anthropic.omit, "page": "p"}),
    ("archive_session", "sessions.archive", SESSION),
    ("delete_session", "sessions.delete", SESSION),
    ("send_events", "sessions.events.send", SESSION | {"events": (MESSAGE,)}),
    ("list_events", "sessions.events.list", SESSION | TIME_FILTERS | {"types": ["agent.message"], "limit": 5}),
    ("list_events", "sessions.threads.events.list", THREAD | {"limit": 5}),
    ("stream_events", "sessions.events.stream", SESSION | {"event_deltas": ["agent.message"]}),
    ("stream_events", "sessions.threads.events.stream", THREAD),
    ("list_threads", "sessions.threads.list", SESSION | {"statuses": ["idle"], "limit": 5}),
    ("get_thread", "sessions.threads.retrieve", THREAD),
    ("archive_thread", "sessions.threads.archive", THREAD),
    ("create_agent", "agents.create", {"name": "n", "model": "m", "metadata": {"key": anthropic.omit}}),
    ("get_agent", "agents.retrieve", {"agent_id": "a", "version": 2}),
    ("update_agent", "agents.update", {"agent_id": "a", "version": 2, "system": anthropic.NOT_GIVEN}),
    ("create_environment", "environments.create", {"name": "n"}),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def summarize_request(request):
    return {
        "route": (request.method, request.url.path),
        "query": sorted(pair for pair in request.url.params.multi_items() if pair[0] != "beta"),
        "body": json.loads(request.content or "{}"),
        "betas": set(request.headers["anthropic-beta"].split(",")),
        "headers": (request.headers["anthropic-workspace-id"], request.headers["x-trace"]),
    }


@pytest.mark.parametrize(("method", "sdk_method", "keywords"), CALLS, ids=[call[1] for call in CALLS])
async def test_request_equals_the_sdk_request(method, sdk_method, keywords):
    sdk_requests = []
    transport = httpx2.MockTransport(lambda request: sdk_requests.append(request) or httpx2.Response(200, json={}))
    async with anthropic.AsyncAnthropic(api_key=KEY, http_client=httpx2.AsyncClient(transport=transport)) as sdk:
        await operator.attrgetter(sdk_method)(sdk.beta)(**keywords, **COMMON_KEYWORDS)
    server = MockServer()
    async with server.create_client() as client:
        call = getattr(client, method)(**keywords, **COMMON_KEYWORDS)
        if method == "stream_events":
            async with call:
                pass
        else:
            await call
    assert summarize_request(server.requests[0]) == summarize_request(sdk_requests[0])


async def test_unknown_filter_and_local_option_raise_before_any_request():
    server = MockServer()
    async with server.create_client() as client:
        with pytest.raises(TypeError, match="created_before"):
            await client.list_sessions(created_before=TIME)
        with pytest.raises(TypeError, match="api_key"):
            await client.create_session("a", "e", api_key="secret")
    assert not server.requests
