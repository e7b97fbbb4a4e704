"""A refund tool whose calls are escalated to a team."""

from typing import Annotated

import msgspec

from session_handlers import Inbox
from session_router import Deny, Escalate, Router

from ..session.support import build_custom_call, get_content_text
from .support import POLL_INTERVAL

TEAM = {"approvers": ["ana", "bo", "cy"], "required_approvals": 2}


def create_team_router(inbox, **rule):
    """Return a router that escalates each refund with `rule`, and denies a refund of the order `frozen`."""
    router = Router()
    router.include(Inbox(inbox, poll=POLL_INTERVAL) if isinstance(inbox, str) else inbox)

    @router.tool
    async def refund(order: str, cents: Annotated[int, msgspec.Meta(gt=0)]) -> str:
        """Refund an order."""
        return f"Refunded {cents}"

    @router.approver(gate=True, tool=["refund", "bash"])
    async def check_refund(call, ctx):
        if call.input.get("order") == "frozen":
            return Deny("That order is frozen.")
        return Escalate("A large refund", **rule)

    return router


def attach_team_router(approval_harness, **rule):
    return approval_harness.attach_router(create_team_router(approval_harness.location, **rule))


def build_refund_input(cents=5000, order="A1"):
    return {"order": order, "cents": cents}


async def request_refund(approval_harness, **options):
    return await approval_harness.create_request(build_custom_call("refund", input=build_refund_input()), **options)


async def wait_for_result_text(approval_harness, call):
    return get_content_text(await approval_harness.sim.until(lambda: call.result, timeout=30))
