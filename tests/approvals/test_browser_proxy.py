"""The page over HTTPS behind nginx, which removes a path prefix and redirects to its own login."""

# ruff: noqa: F401, F811  (imported fixtures)
import socket
import subprocess

import anyio
import pytest
from playwright.async_api import expect

from session_handlers import Inbox
from session_handlers.approvals.web import ApprovalsPage

from .browser_support import DESKTOP, anyio_backend, browser, find_program, get_button, get_status, open_page
from .support import serve_app, wait_for_result

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

NGINX_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  default_type text/html;
  server {
    listen 127.0.0.1:%(port)d ssl;
    ssl_certificate certificate.pem;
    ssl_certificate_key key.pem;
    location = /login { return 200 '<a href="/session">Log in</a>'; }
    location = /session {
      add_header Set-Cookie "user=ana; Path=/; Secure; HttpOnly";
      return 302 /team/approvals/;
    }
    location /team/approvals/ {
      if ($cookie_user = "") { return 302 /login; }
      if ($cookie_user = "expired") { return 200 '<h1>Log in</h1>'; }
      proxy_set_header X-User $cookie_user;
      proxy_pass %(upstream_url)s/;
    }
  }
}
"""


async def is_listening(port):
    try:
        async with await anyio.connect_tcp("127.0.0.1", port):
            return True
    except OSError:
        return False


@pytest.fixture
async def proxy_url(approval_harness, tmp_path):
    nginx = find_program("nginx")
    arguments = "req -x509 -newkey rsa:2048 -noenc -subj /CN=127.0.0.1 -keyout key.pem -out certificate.pem"
    await anyio.run_process([find_program("openssl"), *arguments.split()], cwd=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    app = ApprovalsPage(Inbox(approval_harness.location), authenticate=lambda request: request.headers.get("x-user"))
    with serve_app(app) as upstream_url:
        (tmp_path / "nginx.conf").write_text(NGINX_CONFIGURATION % {"port": port, "upstream_url": upstream_url})
        command = [nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        async with await anyio.open_process(command, stdout=subprocess.DEVNULL, stderr=None) as proxy:
            try:
                await wait_for_result(lambda: is_listening(port))
                yield f"https://127.0.0.1:{port}/team/approvals"
            finally:
                proxy.terminate()


async def test_answer_is_recorded_only_after_a_new_login(approval_harness, browser, proxy_url):
    async with (
        approval_harness.attach_router(),
        open_page(browser, DESKTOP | {"ignore_https_errors": True}, proxy_url) as page,
    ):
        call, request = await approval_harness.create_request()
        await page.get_by_role("link", name="Log in").click()
        await page.get_by_role("textbox").press_sequentially("Not today")
        for cookie_value in ("", "expired"):  # a redirect, and a login page with status 200
            await page.context.add_cookies(
                [{"name": "user", "value": cookie_value, "domain": "127.0.0.1", "path": "/"}]
            )
            await expect(page.get_by_role("alert")).to_have_text("You are signed out. Sign in again to answer.")
            await get_button(page, "Deny").click()
            await expect(get_status(page)).to_contain_text("may not have been recorded. You are signed out.")
            assert await approval_harness.get_state(request) == "pending"

        await page.context.clear_cookies()
        async with page.context.expect_page() as new_page:
            await page.get_by_role("link", name="Sign in").click()
        await (await new_page.value).get_by_role("link", name="Log in").click()
        await expect(get_status(page)).to_contain_text("has not been recorded")
        await get_button(page, "Deny").click()
        assert await approval_harness.wait_for_decision(call) == ("deny", "Not today")

        await page.context.add_cookies([{"name": "user", "value": "bo", "domain": "127.0.0.1", "path": "/"}])
        await expect(page.get_by_text("Signed in as bo")).to_be_visible()
        await expect(page.locator(".row")).to_have_count(0)  # the page has reloaded
