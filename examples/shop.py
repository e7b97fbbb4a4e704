"""A FastAPI service with a policy, Slack approvals, three tools, an audit log and auto-archiving."""

from fastapi import APIRouter, FastAPI

from session_handlers import AuditLog, AutoArchive, Inbox, Policy
from session_handlers.approvals.slack import SlackApprovals
from session_router import Router, Service

policy = Policy(extends=["read_only_shell", "secrets"], escalate=["refund"], escalation_timeout=15 * 60)
router = Router()
inbox = Inbox()
router.include(policy, inbox, AuditLog("audit.jsonl"), AutoArchive())


@router.tool(idempotent=True)
async def lookup_order(order_id: str) -> dict:
    """Look an order up by its id."""
    return {"id": order_id, "cents": 500}


@router.tool(key="order_id")
async def refund(order_id: str) -> str:
    """Refund an order."""
    return f"Refunded order {order_id}"


@router.tool
async def email_customer(order_id: str, text: str) -> str:
    """Write to the customer of an order."""
    return "Sent"


def create_app(client, **slack_settings) -> FastAPI:
    service = Service(router, client, name="shop")
    slack = SlackApprovals(inbox, **slack_settings)
    app = FastAPI(lifespan=service.lifespan)
    app.include_router(APIRouter(lifespan=lambda app: slack.running()))  # posts requests to Slack
    app.add_route("/slack", slack, methods=["POST"])

    @app.post("/sessions/{session_id}/messages")
    async def send_message(session_id: str, text: str) -> str:  # put your own authentication in front of this
        await service.add(session_id)
        return (await service.run(session_id, text)).text

    return app
