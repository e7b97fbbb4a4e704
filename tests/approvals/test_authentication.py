"""The rate limit on wrong passwords, and errors from `authenticate`."""

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from session_handlers import Inbox
from session_handlers.approvals.web import ApprovalsPage

from ..clocks import virtual_time  # noqa: F401

pytestmark = pytest.mark.anyio

CORRECT_CREDENTIALS = ("ana", "sesame")
WRONG_CREDENTIALS = ("ana", "guess")


def create_page():
    return ApprovalsPage(Inbox(), passwords={"ana": "sesame", "bo": "other"})


async def get_page(app, auth=None, *, address="192.0.2.1", cookies=None):
    """Call the app in-process. `address` is only the client address in the ASGI scope."""
    transport = httpx.ASGITransport(app, client=(address, 1234))
    async with httpx.AsyncClient(transport=transport, base_url="https://approvals.test", cookies=cookies) as http:
        return await http.get("/", auth=auth)


async def count_checked_attempts(app, addresses, auth=WRONG_CREDENTIALS, cookies=None):
    status_codes = [(await get_page(app, auth, address=address, cookies=cookies)).status_code for address in addresses]
    assert set(status_codes) <= {401, 429}
    return status_codes.count(401)


async def test_wrong_passwords_return_429_until_retry_after():
    page = create_page()
    assert await count_checked_attempts(page, ["192.0.2.1"] * 22, auth=None) == 22  # not password attempts
    assert await count_checked_attempts(page, ["192.0.2.1"] * 22) == 20
    assert (await get_page(page, CORRECT_CREDENTIALS, address="192.0.2.2")).status_code == 200
    await anyio.sleep(20.5)
    response = await get_page(page, CORRECT_CREDENTIALS)  # a 200 would confirm a guess
    assert response.status_code == 429
    assert response.headers["retry-after"] == "40"
    await anyio.sleep(40)
    assert (await get_page(page, CORRECT_CREDENTIALS)).status_code == 200


async def test_ipv6_network_is_one_client():
    assert await count_checked_attempts(create_page(), [f"2001:db8::{index}" for index in range(22)]) == 20


async def test_total_limit_does_not_lock_out_signed_in_users():
    page = create_page()
    cookies = (await get_page(create_page(), CORRECT_CREDENTIALS)).cookies  # from another replica
    await get_page(page, ("bo", "other"), address="192.0.2.2")
    addresses = ["192.0.2.1"] * 20 + [f"198.51.100.{index}" for index in range(100)]
    assert await count_checked_attempts(page, addresses) == 100
    assert (await get_page(page, CORRECT_CREDENTIALS, address="192.0.2.3")).status_code == 429
    assert (await get_page(page, CORRECT_CREDENTIALS, cookies=cookies)).status_code == 200
    assert (await get_page(page, ("bo", "other"), address="192.0.2.2")).status_code == 200


async def test_cookie_grants_no_access_and_has_its_own_limit():
    page = create_page()
    response = await get_page(page, CORRECT_CREDENTIALS)
    assert {"HttpOnly", "Secure", "SameSite=strict"} <= set(response.headers["set-cookie"].split("; "))
    cookies = response.cookies
    assert (await get_page(page, cookies=cookies)).status_code == 401
    assert await count_checked_attempts(page, ["192.0.2.1"] * 20) == 20
    assert (await get_page(page, ("bo", "other"), cookies=cookies)).status_code == 429
    assert (await get_page(page, CORRECT_CREDENTIALS, cookies=dict.fromkeys(cookies, "0" * 64))).status_code == 429
    assert await count_checked_attempts(page, [f"198.51.100.{index}" for index in range(22)], cookies=cookies) == 20


async def test_http_exception_from_authenticate_becomes_the_response():
    def reject_request(request):
        raise HTTPException(401)

    async def redirect_to_login(request, error):
        return RedirectResponse("/login")

    page = ApprovalsPage(Inbox(), authenticate=reject_request)
    assert (await get_page(page)).status_code == 401
    app = Starlette(routes=[Mount("/", page)], exception_handlers={401: redirect_to_login})
    assert (await get_page(app)).headers["location"] == "/login"
