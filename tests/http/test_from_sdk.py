"""`Client.from_sdk`, with real clients of the official SDK."""

import itertools
import json
import ssl

import anthropic
import anyio
import httpx
import httpx2
import pytest
from anthropic.lib.credentials import AccessToken
lazy import botocore.auth
lazy import botocore.awsrequest
lazy import botocore.credentials

import session_router as sr
from session_router import Client, Router
from session_router._conversation.identity import compute_identity
from session_router.testing import Simulator

from .servers import EMPTY_RESPONSE, create_certificate, run_server
from .support import KEY, MESSAGE, MockServer, build_response, open_stream

pytestmark = pytest.mark.anyio
BASE_URL = "http://mock.invalid/gateway"
PROFILE_URL = "https://mock.invalid/profile"
SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the default certificates is slow
AWS_OPTIONS = {"aws_access_key": "AKIDEXAMPLE", "aws_secret_key": "dummy", "aws_region": "us-east-1"}


@pytest.fixture(params=["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["Async", pytest.param("", marks=pytest.mark.slow)])
def create_sdk(request):
    """A factory for the async or the sync client of a platform. It opens no connection, so it needs no closing."""

    def create_sdk_client(name="Anthropic", http_options=None, **options):
        http_client = getattr(httpx2, f"{request.param}Client")(
            **{"trust_env": False, "verify": SSL_CONTEXT} | (http_options or {})
        )
        return getattr(anthropic, request.param + name)(http_client=http_client, **{"base_url": BASE_URL} | options)

    return create_sdk_client


async def test_address_headers_query_and_current_key_are_used(create_sdk, monkeypatch):
    headers = {"X-Team": "a", "anthropic-beta": "extra"}
    sdk = create_sdk(api_key=KEY, default_headers=headers, default_query={"team": "a b", "limit": 1})
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-late: 1")
    server = MockServer()
    client = Client.from_sdk(sdk, transport=server, headers={"anthropic-beta": "own"})
    await client.request("GET", "/v1/vaults", params={"limit": 2})
    sdk.api_key = "rotated"
    await client.send_events("s/1", [MESSAGE])
    first, second = server.requests
    assert str(first.url) == f"{BASE_URL}/v1/vaults?limit=2&team=a%20b"
    assert str(second.url) == f"{BASE_URL}/v1/sessions/s%2F1/events?team=a%20b&limit=1"
    assert json.loads(second.content) == {"events": [MESSAGE]}
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer {KEY}", "Bearer rotated"]
    assert first.headers["anthropic-beta"] == "managed-agents-2026-04-01,extra,own"
    assert {name for name in first.headers if name.startswith("x-")} == {"x-team"}
    assert KEY not in repr(client) + repr(vars(client))


async def test_token_is_cached_and_renewed_after_a_401(create_sdk):
    numbers = itertools.count(1)
    sdk = create_sdk(credentials=lambda: AccessToken(token=f"token-{next(numbers)}", expires_at=None))
    server = MockServer({}, build_response(status=401), {}, build_response(status=401), {})
    client = Client.from_sdk(sdk, transport=server)
    await client.get_session("s")
    await client.send_events("s", [MESSAGE])
    await open_stream(client)
    assert [request.headers["authorization"][-1] for request in server.requests] == list("11223")
    assert server.requests[0].headers["anthropic-beta"] == "managed-agents-2026-04-01,oauth-2025-04-20"


@pytest.mark.slow
async def test_profile_on_disk_supplies_workspace_and_rotated_token(create_sdk, tmp_path, monkeypatch):
    def write_file(directory_name, content):
        path = tmp_path / directory_name / "work.json"
        path.parent.mkdir(exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(json.dumps(content))

    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    write_file(
        "configs", {"authentication": {"type": "user_oauth"}, "workspace_id": "wrkspc_1", "base_url": PROFILE_URL}
    )
    write_file("credentials", {"type": "oauth_token", "access_token": "token-1"})
    server = MockServer({}, build_response(status=401), {})
    client = Client.from_sdk(create_sdk(profile="work", base_url=None), transport=server)
    await client.get_session("s")
    write_file("credentials", {"type": "oauth_token", "access_token": "token-2"})
    await client.get_session("s")
    first, _, last = server.requests
    assert str(first.url) == f"{PROFILE_URL}/v1/sessions/s"
    assert first.headers["anthropic-workspace-id"] == "wrkspc_1"
    assert (first.headers["authorization"], last.headers["authorization"]) == ("Bearer token-1", "Bearer token-2")


@pytest.mark.parametrize(
    ("error", "expected_class"),
    [(RuntimeError(KEY), sr.APIConnectionError), (anthropic.AnthropicError(KEY), sr.AuthenticationError)],
)
async def test_provider_failure_is_a_refused_api_error(create_sdk, error, expected_class):
    def fetch_token():
        raise error

    server = MockServer()
    client = Client.from_sdk(create_sdk(credentials=fetch_token), transport=server, max_retries=0)
    with pytest.raises(expected_class) as raised:
        await client.send_events("s", [MESSAGE])
    assert raised.value.refused and KEY not in str(raised.value) and not server.requests


@pytest.mark.parametrize(
    ("name", "options", "header", "expected"),
    [
        ("AnthropicFoundry", {"api_key": KEY}, "api-key", KEY),
        ("AnthropicFoundry", {"azure_ad_token_provider": lambda: "t"}, "authorization", "Bearer t"),
        ("AnthropicGoogleCloud", {"token_provider": lambda: "t", "workspace_id": "w"}, "authorization", "Bearer t"),
        ("AnthropicAWS", {"api_key": KEY, "workspace_id": "w", "aws_region": "r"}, "anthropic-workspace-id", "w"),
    ],
)
async def test_platform_credentials(create_sdk, name, options, header, expected):
    server = MockServer()
    await Client.from_sdk(create_sdk(name, **options), transport=server).get_session("s")
    assert server.requests[0].headers[header] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "service", "host"),
    [
        ("AnthropicAWS", {"workspace_id": "w"}, "aws-external-anthropic", "mock.invalid"),
        ("AnthropicBedrock", {"base_url": None}, "bedrock", "bedrock.us-east-1.amazonaws.com"),
    ],
)
async def test_signature_covers_the_request_as_sent(create_sdk, name, options, service, host):
    server = MockServer()
    client = Client.from_sdk(create_sdk(name, **AWS_OPTIONS, **options), transport=server)
    await client.request("GET", "/v1/sessions", params={"title": "a b", "statuses": ["idle"]})
    await client.request("POST", "/v1/sessions", json={"title": "x" * 200_000})
    signer = botocore.auth.SigV4Auth(botocore.credentials.Credentials("AKIDEXAMPLE", "dummy"), service, "us-east-1")
    for request in server.requests:
        fields = dict(field.split("=") for field in request.headers["authorization"].split(", "))
        headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
        signed = botocore.awsrequest.AWSRequest(request.method, str(request.url), headers, request.content)
        signed.context["timestamp"] = headers["x-amz-date"]
        text = signer.string_to_sign(signed, signer.canonical_request(signed))
        assert (request.url.host, headers["host"], fields["Signature"]) == (host, host, signer.signature(text, signed))


async def test_auth_flow_of_the_http_client_runs(create_sdk):
    class LoginAuth(httpx2.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            response = yield httpx2.Request("POST", f"{BASE_URL}/login", json={"user": "ada"})
            request.headers["x-ticket"] = response.json()["ticket"]
            yield request

    server = MockServer({"ticket": "t"}, {"id": "s"})
    sdk = create_sdk(api_key=KEY, http_options={"auth": LoginAuth(), "headers": {"x-team": "a"}})
    assert await Client.from_sdk(sdk, transport=server).get_session("s") == {"id": "s"}
    assert (server.requests[1].headers["x-ticket"], server.requests[1].headers["x-team"]) == ("t", "a")


async def test_certificate_authority_and_proxy_are_used(create_sdk, tmp_path):
    certificate = create_certificate(tmp_path)
    http_options = {"verify": ssl.create_default_context(cafile=certificate)}
    async with run_server(certificate=certificate) as address:
        sdk = create_sdk(api_key=KEY, base_url=f"https://{address}", http_options=http_options)
        async with Client.from_sdk(sdk) as client:
            assert await client.get_session("s") == {}
    received = []

    async def record_request(stream):
        received.append(await stream.receive())
        await stream.send(EMPTY_RESPONSE)

    async with run_server(record_request) as address:
        sdk = create_sdk(api_key=KEY, http_options={"proxy": f"http://user:pass@{address}"})
        async with Client.from_sdk(sdk) as client:
            await client.get_session("s")
    assert received[0].startswith(f"GET {BASE_URL}/v1/sessions/s ".encode()) and b"Basic dXNlcjpwYXNz" in received[0]


async def test_custom_transport_is_used_and_its_errors_are_mapped(create_sdk):
    def handle_request(request):
        if request.method == "GET":
            raise httpx2.ReadError("reset")
        return httpx2.Response(200, content=request.content)

    sdk = create_sdk(api_key=KEY, http_options={"transport": httpx2.MockTransport(handle_request)})
    async with Client.from_sdk(sdk, max_retries=0) as client:
        assert await client.request("POST", "/v1/vaults", json={"a": 1}) == {"a": 1}
        with pytest.raises(sr.APIConnectionError, match="ReadError"):
            await client.get_session("s")
    assert not sdk.is_closed()


def test_unsupported_clients_are_rejected(create_sdk):
    vertex = create_sdk("AnthropicVertex", region="r", project_id="p", access_token="t")
    for sdk, options, expected in [
        (httpx.AsyncClient, {}, "takes a client"),
        (vertex, {}, "AnthropicGoogleCloud"),
        (anthropic.Anthropic(api_key=KEY, middleware=[lambda request, call_next: None]), {}, "middleware"),
        (create_sdk(api_key=KEY), {"api_key": KEY}, "api_key= does not apply"),
    ]:
        with pytest.raises(sr.ConfigurationError, match=expected):
            Client.from_sdk(sdk, **options)


class CustomTransport(httpx2.AsyncHTTPTransport):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("transport_class", [httpx2.AsyncHTTPTransport, CustomTransport])
async def test_session_upload_and_conversation_over_loopback(transport_class, tmp_path):
    async def run_agent(agent):
        await agent.say("Hello")

    router = Router()
    path = tmp_path / "data.csv"
    path.write_bytes(b"x" * 200_000)
    async with Simulator() as sim, sim.serve() as base_url:
        sim.messages.reply("Hi")
        http_client = httpx2.AsyncClient(transport=transport_class())
        async with (
            anthropic.AsyncAnthropic(api_key=KEY, base_url=base_url, http_client=http_client) as sdk,
            Client.from_sdk(sdk) as client,
        ):
            fields = {"agent": sim.agent(run_agent), "environment_id": sim.environment(), "files": [path]}
            async with router.start_session(client, **fields, store=":memory:") as session:
                assert (await session.run("Go")).text == "Hello"
            assert (await router.conversation(client, model="claude-sonnet-5", max_tokens=9).send("Go")).text == "Hi"


@pytest.mark.slow
async def test_federation_token_is_exchanged_once(create_sdk):
    exchanges = []

    def exchange_token(request):
        exchanges.append(json.loads(request.content)["assertion"])
        return httpx2.Response(200, json={"access_token": "federated", "token_type": "Bearer", "expires_in": 3600})

    credentials = anthropic.WorkloadIdentityCredentials(
        identity_token_provider=lambda: "jwt",
        federation_rule_id="fdrl_1",
        organization_id="org_1",
        http_client=httpx2.Client(transport=httpx2.MockTransport(exchange_token)),
    )
    server = MockServer()
    client = Client.from_sdk(create_sdk(credentials=credentials, base_url="https://mock.invalid"), transport=server)
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(client.get_session, "s")
    assert exchanges == ["jwt"]
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer federated"}


async def test_stored_conversation_is_not_shared_between_api_keys(create_sdk):
    identities = {compute_identity(Client.from_sdk(create_sdk(api_key=key)), "chat") for key in ("a", "a", "b")}
    assert len(identities) == 2
