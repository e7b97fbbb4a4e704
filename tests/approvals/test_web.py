"""Authentication, CSRF protection and input validation of the approvals page."""

import anyio
import httpx
import pytest

from session_handlers import Inbox
from session_handlers.approvals.web import ApprovalsPage
from session_router import ConfigurationError

from .support import asyncio_only

pytestmark = pytest.mark.anyio

ALLOW_BODY = {"answer": "allow"}
CREDENTIALS = ("ana", "sésame")


def create_page_client(approval_harness, **options):
    page = ApprovalsPage(approval_harness.inbox, **options or {"passwords": dict([CREDENTIALS])})
    return httpx.AsyncClient(transport=httpx.ASGITransport(page), base_url="http://approvals.test")


@pytest.mark.parametrize("options", [{}, {"passwords": {}}, {"passwords": {"ana": ""}}, {"passwords": {"ana": None}}])
def test_missing_authentication_raises_configuration_error(options):
    with pytest.raises(ConfigurationError, match="passwords="):
        ApprovalsPage(Inbox(), **options)


async def test_unauthenticated_requests_return_401(approval_harness):
    async with approval_harness.attach_router(), create_page_client(approval_harness) as http:
        _, request = await approval_harness.create_request()
        path = f"/requests/{request.id}"
        for auth in (None, ("ana", "wrong"), ("bo", ""), ("", "")):
            responses = [await http.get(url, auth=auth) for url in ("/", "/requests", path)]
            responses.append(await http.post(path, json=ALLOW_BODY, auth=auth))
            assert {response.status_code for response in responses} == {401}
        assert (await http.get("/", headers={"authorization": "Basic ?"})).status_code == 401
        assert "frame-ancestors 'none'" in (await http.get("/", auth=CREDENTIALS)).headers["content-security-policy"]
        assert await approval_harness.get_state(request) == "pending"


async def test_authenticate_must_return_a_non_blank_name(approval_harness):
    async def authenticate_ticket(request):
        return {"good": "bo", "truthy": True, "blank": " "}.get(request.headers["x-ticket"])

    async with (
        approval_harness.attach_router(),
        create_page_client(approval_harness, authenticate=authenticate_ticket) as http,
    ):
        _, request = await approval_harness.create_request()
        for ticket, expected_status in [("none", 401), ("truthy", 401), ("blank", 401), ("good", 200), ("good", 409)]:
            response = await http.post(f"/requests/{request.id}", json=ALLOW_BODY, headers={"x-ticket": ticket})
            assert response.status_code == expected_status
        assert "allowed by bo" in response.json()["message"]


@asyncio_only  # on trio, httpx warns about a partially read body
async def test_cross_site_and_malformed_answers_are_rejected(approval_harness):
    async with approval_harness.attach_router(), create_page_client(approval_harness) as http:
        _, request = await approval_harness.create_request()
        for expected_status, options in [
            (403, {"data": ALLOW_BODY}),
            (403, {"json": ALLOW_BODY, "headers": {"content-type": "text/plain"}}),
            (403, {"json": ALLOW_BODY, "headers": {"sec-fetch-site": "cross-site"}}),
            (403, {"json": ALLOW_BODY, "headers": {"sec-fetch-site": "same-site"}}),
            (403, {"json": ALLOW_BODY, "headers": {"origin": "http://other.test"}}),
            (403, {"json": ALLOW_BODY, "headers": {"origin": "null"}}),
            (400, {"json": {}}),
            (400, {"json": {"answer": "maybe"}}),
            (400, {"json": ALLOW_BODY | {"by": "bo"}}),
            (400, {"json": ALLOW_BODY | {"reason": "x" * 2**20}}),
            (200, {"json": ALLOW_BODY, "headers": {"origin": "http://approvals.test"}}),
        ]:
            assert await approval_harness.get_state(request) == "pending"
            assert (
                await http.post(f"/requests/{request.id}", auth=CREDENTIALS, **options)
            ).status_code == expected_status
        assert (await http.post("/requests/none", json=ALLOW_BODY, auth=CREDENTIALS)).status_code == 404


async def test_corrupt_store_returns_503(approval_harness):
    await anyio.Path(approval_harness.location).write_text("not a database" * 100)
    async with create_page_client(approval_harness) as http:
        assert (await http.get("/requests", auth=CREDENTIALS)).status_code == 503
