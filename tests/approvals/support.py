"""Helpers for the approval tests."""

import contextlib
import socket
import threading

import anyio
import pytest
import uvicorn

from session_handlers import Inbox
from session_router import Escalate, Router

from ..session.support import build_builtin_call

POLL_INTERVAL = 0.02
REQUESTS_TABLE = "session_router_approvals"
UNSAFE_TEXT = "<img src=x onerror=\"document.title='run'\"> <!channel> \x1b[2J\u202egnp.sh\x00"
ESCAPED_TEXT = "<img src=x onerror=\"document.title='run'\"> <!channel> ⟨U+001B⟩[2J⟨U+202E⟩gnp.sh⟨U+0000⟩"

on_each_database = pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True)
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def create_escalating_router(inbox, timeout=900):
    router = Router()

    @router.approver(gate=True)
    async def escalate_call(call, ctx):
        return Escalate("It needs a second look", timeout=timeout, by=f"escalate {call.full_name}")

    router.include(inbox)
    return router


def create_refund_router(approval_harness, default_cents):
    router = approval_harness.create_router()

    @router.tool
    async def refund(order: str, cents: int = default_cents) -> str:
        """Refund an order."""
        return f"Refunded {cents}"

    return router


async def wait_for_result(find_result):
    """Poll the async function `find_result` until it returns a truthy value, and return that value."""
    with anyio.fail_after(30):
        while True:
            result = await find_result()
            if result:
                return result
            await anyio.sleep(0.01)


class ApprovalHarness:
    """A simulated session whose calls are all escalated.

    `inbox` is the approver's side. It has its own connection, and shares only the database with the router's inbox.
    """

    def __init__(self, sim, client, location, approver_store):
        self.sim = sim
        self.client = client
        self.location = location
        self.sim_session = sim.session()
        self.inbox = Inbox(approver_store, poll=POLL_INTERVAL)

    def create_router(self, timeout=900, poll=POLL_INTERVAL):
        return create_escalating_router(Inbox(self.location, poll=poll), timeout)

    def attach_router(self, router=None, sim_session=None):
        router = router or self.create_router()
        sim_session = sim_session or self.sim_session
        return router.attach(self.client, sim_session.id, store=self.location, grace=1)

    def emit_call(self, event=None, *, sim_session=None, **input):
        """Emit `event`, or else a bash call with `input`, and return the simulator's record of the call."""
        sim_session = sim_session or self.sim_session
        emitted = sim_session.emit(event or build_builtin_call(input=input or {"command": "make"}))
        return sim_session.calls[emitted["id"]]

    async def wait_for_request(self, call):
        async def find_request():
            return next((request for request in await self.inbox.pending() if request.call_id == call.id), None)

        return await wait_for_result(find_request)

    async def create_request(self, event=None, **options):
        """Emit a call as `emit_call` does, and return it with its pending request."""
        call = self.emit_call(event, **options)
        return call, await self.wait_for_request(call)

    async def wait_for_decision(self, call):
        """Return the `result` and `deny_message` of the confirmation that the server receives for `call`."""
        confirmation = await self.sim.until(lambda: call.confirmation, timeout=30)
        return confirmation["result"], confirmation.get("deny_message")

    async def get_state(self, request):
        return (await self.inbox.get(request.id)).state

    def close_call(self, call):
        self.sim_session.emit({"type": "agent.tool_result", "tool_use_id": call.id, "is_error": True})


@contextlib.contextmanager
def serve_app(app):
    """Serve an ASGI app on loopback from a thread, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise each response takes 40 ms
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
