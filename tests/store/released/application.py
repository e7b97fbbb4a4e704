"""The application that wrote the dumps, and that the tests run on them. It must also run on commit 28a162f."""

from session_handlers.approvals import Inbox
from session_router import Escalate, Router, Service

BASE_URL = "http://released.invalid"
"""Part of every record's scope."""
CONVERSATION_OPTIONS = {"model": "claude-sonnet-5", "max_tokens": 1024, "system": "Be brief.", "id": "ticket-42"}


class Application:
    def __init__(self):
        self.tool_runs = []
        self.observed = []
        self.inbox = Inbox()
        router = Router()
        self.router = router
        router.include(self.inbox)

        @router.tool(key="order")
        async def charge(order: str) -> str:
            """Charge for an order."""
            self.tool_runs.append(order)
            return f"Charged {order} in Київ"

        @router.tool(key="invoice", key_scope="store", key_lifetime=86400)
        async def pay(invoice: int) -> str:
            """Pay an invoice."""
            self.tool_runs.append(invoice)
            return f"Paid {invoice}"

        @router.approver(tool="bash")
        async def escalate(call, ctx):
            return Escalate("Shell access", timeout=3600)

        @router.on("*")
        async def record_event(event, ctx):
            self.observed.append(event)

        @router.on_thread
        async def record_thread_change(change, ctx):
            self.observed.append(change)

        @router.on_finish
        async def record_outcome(outcome, ctx):
            self.observed.append(outcome)

    def create_service(self, client, store, **options):
        return Service(self.router, client, store=store, name="shop", follow=False, grace=0, **options)
