"""`Client.request`, which calls any endpoint."""

import json

import httpx
import pytest

import session_router as sr

from ..clocks import virtual_time  # noqa: F401
from .support import KEY, MockServer, build_response, compute_intervals

pytestmark = pytest.mark.anyio


async def test_request_sends_query_body_and_headers_below_the_base_path():
    server = MockServer({"id": "vlt_1"})
    client = server.create_client(base_url="http://mock.invalid/gateway")
    params = {"limit": 2, "page": None, "ids": ["a&b"]}
    vault = await client.request(
        "post", "/v1/vaults?a=1", params=params, json=[{"name": "x"}], headers={"X-Trace": "1"}, betas=["extra"]
    )
    [request] = server.requests
    assert vault == {"id": "vlt_1"}
    assert str(request.url) == "http://mock.invalid/gateway/v1/vaults?a=1&limit=2&ids%5B%5D=a%26b"
    assert (request.method, json.loads(request.content)) == ("POST", [{"name": "x"}])
    assert (request.headers["authorization"], request.headers["x-trace"]) == (f"Bearer {KEY}", "1")
    assert request.headers["anthropic-beta"] == "managed-agents-2026-04-01,extra"


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [(b"", "application/json", None), (b"[1]", "application/json; charset=utf-8", [1]), (b"12", "text/csv", b"12")],
)
async def test_response_is_decoded_by_content_type(body, content_type, expected):
    client = MockServer(build_response(body, headers={"content-type": content_type})).create_client()
    assert await client.request("GET", "/v1/files/f/content") == expected


@pytest.mark.parametrize("content_type", ["application/json", "text/html"])
async def test_truncated_json_or_proxy_page_is_a_connection_error(content_type):
    client = MockServer(build_response(b'{"a', headers={"content-type": content_type})).create_client()
    with pytest.raises(sr.APIConnectionError):
        await client.request("GET", "/v1/vaults")


@pytest.mark.parametrize(
    ("method", "failure", "options", "attempt_count"),
    [
        ("GET", build_response(status=500), {}, 3),
        ("DELETE", httpx.ReadError(""), {}, 3),
        ("POST", build_response(status=500), {}, 1),
        ("PATCH", httpx.ReadError(""), {}, 1),
        ("POST", build_response(status=429), {}, 3),
        ("POST", build_response(status=500), {"idempotent": True}, 3),
        ("GET", build_response(status=307, headers={"location": "http://other.invalid/"}), {}, 1),
    ],
)
async def test_request_is_retried_only_if_safe(method, failure, options, attempt_count):
    server = MockServer(failure)
    with pytest.raises(sr.APIError):
        await server.create_client().request(method, "/v1/vaults", **options)
    assert len(server.requests) == attempt_count


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_request_uses_the_rate_limits(method):
    server = MockServer()
    client = server.create_client(reads_per_minute=6, creates_per_minute=6)
    await client.request(method, "/v1/vaults")
    await client.request(method, "/v1/vaults")
    assert compute_intervals(server.times) == [pytest.approx(12)]


async def test_memory_beta_replaces_the_sessions_beta():
    server = MockServer()
    await server.create_client().request("GET", "/v1/memory_stores", betas=["agent-memory-2026-07-22"])
    assert server.requests[0].headers["anthropic-beta"] == "agent-memory-2026-07-22"


async def test_invalid_arguments_are_rejected_before_any_request():
    server = MockServer()
    client = server.create_client()
    hosts = ["http://other.invalid/v1", "//other.invalid", "@other.invalid", ".other.invalid/", "/\\other.invalid"]
    for path in [*hosts, "", None, "/v1/../x", "/v1/%2e%2E/x", "/v1/a#b", "/v1/a\r\nx: y"]:
        with pytest.raises(ValueError, match="path must start"):
            await client.request("GET", path)
    with pytest.raises(ValueError, match="method must be"):
        await client.request("/v1/vaults", "GET")
    with pytest.raises(ValueError, match="has no body"):
        await client.request("GET", "/v1/vaults", json={})
    assert not server.requests
