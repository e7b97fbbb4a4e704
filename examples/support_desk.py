"""A support desk on FastAPI. Each ticket has one session, whose agent can wait hours for the warehouse, ask the
customer a question, and refund an order once two people agree.

support_desk_demo.py runs it. To deploy it, set the variables that `create_app` reads, and run:

    uvicorn --factory support_desk:create_app
"""

import os
import secrets
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path
from pydantic import Field

from session_handlers import Inbox, Questions
from session_handlers.approvals import Request
from session_handlers.approvals.web import ApprovalsPage
from session_handlers.inert import visible
from session_router import (
    Allow,
    Call,
    CallClosed,
    Client,
    Context,
    Defer,
    DeferredCallError,
    Escalate,
    IdempotencyError,
    Outcome,
    Router,
    Service,
    SessionError,
)

OPERATORS = ["ana", "bo", "cy"]

router = Router()
inbox = Inbox(keep_inputs=True)  # so that the history shows each refund
router.include(inbox, Questions(inbox))


def post_note(ticket_id: str | None, text: str) -> None:
    """Stands in for your help desk's API."""
    print(visible(f"[{ticket_id}] {text}"), flush=True)


@router.tool
async def inspect_return(order_id: str, ctx: Context) -> Defer:
    """Have the warehouse inspect a returned order, which takes hours."""
    post_note(ctx.session.external_id, f"Warehouse: please inspect {order_id}.")
    return Defer(timeout=4 * 3600, on_message="interrupt")  # so that the customer can cancel meanwhile


@router.on_call_closed(tool="inspect_return")
async def cancel_inspection(closed: CallClosed, ctx: Context) -> None:
    if closed.status != "completed":
        post_note(ctx.session.external_id, "Warehouse: the inspection is cancelled.")


@router.tool
async def refund(order_id: str, cents: Annotated[int, Field(gt=0)], ctx: Context) -> str:
    """Refund an order."""
    post_note(ctx.session.external_id, f"Payments: refund {cents} cents for {order_id}.")
    return f"Refunded {cents} cents."


@router.approver(tool="refund")
async def review_refund(call: Call, ctx: Context) -> Allow | Escalate:
    if call.input["cents"] <= 1000:
        return Allow()
    return Escalate("The refund is over $10", approvers=OPERATORS, required_approvals=2, timeout=86_400)


@inbox.on_request
async def post_request(request: Request) -> None:
    post_note(request.external_id, f"Question: {request.question}" if request.question else f"Review: {request.why}")


@router.on_finish(max_attempts=10)
async def post_replies(outcome: Outcome, ctx: Context) -> None:
    for message in outcome.messages:
        post_note(ctx.session.external_id, f"Reply: {message.text}")


def create_app() -> FastAPI:
    service = Service(router, Client(), store=os.environ["DESK_STORE"], name="desk")
    session_options = {"agent": os.environ["DESK_AGENT"], "environment_id": os.environ["DESK_ENVIRONMENT"]}
    expected_token = os.environ["DESK_TOKEN"]
    passwords = {name: os.environ[f"DESK_PASSWORD_{name.upper()}"] for name in OPERATORS}

    def check_token(x_token: Annotated[str, Header()]) -> None:
        if not secrets.compare_digest(x_token.encode(), expected_token.encode()):
            raise HTTPException(401)

    app = FastAPI(lifespan=service.lifespan, dependencies=[Depends(check_token)])
    app.mount("/approvals", ApprovalsPage(inbox, passwords=passwords))

    @app.post("/tickets/{ticket_id}/messages", status_code=202)
    async def receive_message(
        ticket_id: Annotated[str, Path(pattern=r"^[\w-]{1,100}$")],
        text: Annotated[str, Body(embed=True, pattern=r"\S")],
        idempotency_key: Annotated[str, Header(min_length=1, max_length=200)],
    ) -> dict[str, str]:
        session_id = await service.get_or_create_session(ticket_id, title=f"Support: {ticket_id}", **session_options)
        try:
            await service.send(session_id, text, idempotency_key=idempotency_key)
        except IdempotencyError as error:
            raise HTTPException(409, str(error)) from error
        return {"session_id": session_id}

    @app.get("/sessions/{session_id}/outcome")
    async def wait_for_outcome(session_id: str) -> dict[str, str]:
        try:
            outcome = await service.wait(session_id, timeout=120)
        except (SessionError, TimeoutError) as error:
            raise HTTPException(409, str(error)) from error
        return {"kind": type(outcome).__name__, "text": outcome.text}

    @app.get("/inspections")
    async def list_inspections() -> list[dict[str, str]]:
        deferred_calls = await service.list_deferred_calls(tool="inspect_return")
        return [{"session_id": item.origin, "call_id": item.call.id, **item.call.input} for item in deferred_calls]

    @app.post("/inspections/{session_id}/{call_id}", status_code=204)
    async def receive_report(session_id: str, call_id: str, report: Annotated[str, Body(embed=True)]) -> None:
        try:
            await service.answer_call(session_id, call_id, report)
        except DeferredCallError as error:
            raise HTTPException(409, str(error)) from error

    return app
