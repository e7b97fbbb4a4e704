"""A mock of Slack's Web API on loopback, which the tests call through the official SDK."""

import hashlib
import hmac
import json
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

import anyio
import httpx

from session_handlers import Inbox
from session_handlers.approvals.slack import SlackApprovals
from session_router import Store

from ..clocks import wait_until
from .support import POLL_INTERVAL

POST = "chat.postMessage"
UPDATE = "chat.update"
POST_EPHEMERAL = "chat.postEphemeral"
SETTINGS = {"token": "xoxb-test", "signing_secret": "secret", "channel": "#approvals", "approvers": ["UANA"]}


class MockSlackHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        method = self.path[1:]
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        assert self.headers["authorization"] == "Bearer xoxb-test"
        server.on_call()
        result = {"ok": True, "channel": "C1", "ts": f"{len(server.calls[POST])}.0", "message": body}
        if server.error_code:
            result |= {"ok": False, "error": server.error_code}
        else:
            server.call_times[method].append(time.time())
            server.calls[method].append(body)
        responses = server.responses[method]
        status_code, headers, content = responses.pop(0) if responses else (200, {}, json.dumps(result))
        server.has_http_error |= status_code != 200
        self.send_response(status_code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *arguments):
        pass


class MockSlackServer(HTTPServer):
    def __init__(self, location):
        super().__init__(("127.0.0.1", 0), MockSlackHandler)
        self._location = location
        self.calls = {method: [] for method in (POST, UPDATE, POST_EPHEMERAL)}
        self.call_times = {method: [] for method in self.calls}
        self.responses = {method: [] for method in self.calls}
        """Queued `(status_code, headers, content)` tuples, which replace the next successful responses."""
        self.error_code = None
        """While set, every call fails with this code and is not recorded."""
        self.on_call = lambda: None
        self.has_http_error = False

    def create_app(self, store=None):
        inbox = Inbox(store or Store(self._location), poll=POLL_INTERVAL)
        return SlackApprovals(inbox, **SETTINGS, base_url=f"http://127.0.0.1:{self.server_port}")

    async def wait_for_call(self, method, index=0):
        await wait_until(lambda: len(self.calls[method]) > index)
        return self.calls[method][index]

    async def wait_for_call_count(self, method, count):
        with anyio.fail_after(15):  # shorter than a lease, so that a retry must not depend on its expiry
            await self.wait_for_call(method, count - 1)

    async def click_button(self, message, label, **options):
        """Post a click to a new app, in-process, and return the status code."""
        body, headers = build_click(get_buttons(message)[label], **options)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.create_app())) as http:
            return (await http.post("http://app.test/slack", content=body, headers=headers)).status_code


def build_click(action, *, user_id="UANA", reason=None, has_state=True, secret="secret", age_seconds=0):
    """Return the body and headers of a signed `block_actions` request."""
    payload = {"type": "block_actions", "user": {"id": user_id}, "channel": {"id": "C1"}, "actions": [action]}
    if has_state:
        payload["state"] = {"values": {"reason": {"reason": {"type": "plain_text_input", "value": reason}}}}
    body = urlencode({"payload": json.dumps(payload)})
    timestamp = int(time.time()) - age_seconds
    signature = hmac.new(secret.encode(), f"v0:{timestamp}:{body}".encode(), hashlib.sha256).hexdigest()
    return body, {"x-slack-request-timestamp": str(timestamp), "x-slack-signature": f"v0={signature}"}


def get_buttons(message):
    rows = [block["elements"] for block in message["blocks"] if block["type"] == "actions"]
    return {button["text"]["text"]: button for row in rows for button in row}


def join_texts(node, element_type="text"):
    """Return the concatenated text of every element of `element_type` in `node`."""
    if isinstance(node, dict):
        return node["text"] if node.get("type") == element_type else join_texts(list(node.values()), element_type)
    return "".join(join_texts(child, element_type) for child in node) if isinstance(node, list) else ""
