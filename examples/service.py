"""A FastAPI service whose agent refunds orders, with the approvals page and a live event feed.

    python examples/service.py [PORT] [--live]

It needs `pip install 'session-router[all]' fastapi`. For several replicas, give the service a PostgreSQL URL.
"""

import secrets
import socket
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from stage import create_agent_and_environment, open_client

from session_handlers import Inbox
from session_handlers.approvals.web import ApprovalsPage
from session_router import Allow, Call, Client, Context, Escalate, Router, Service, SessionError
from session_router.service.web import EventFeed
from session_router.testing import Agent

router = Router()
inbox = Inbox()
router.include(inbox)


@dataclass
class Shop:
    refunded: dict[str, int] = field(default_factory=dict)


@router.tool(permission="ask")
async def refund(order: str, cents: int, ctx: Context) -> str:
    """Refund an order."""
    ctx.get(Shop).refunded[order] = cents
    return f"Refunded {cents} cents for {order}."


@router.approver(tool="refund")
async def escalate_large_refunds(call: Call, ctx: Context) -> Allow | Escalate:
    return Allow() if call.input["cents"] <= 1000 else Escalate("This refund is over $10")


def create_app(client: Client, agent_id: str, environment_id: str, store: Path, password: str) -> FastAPI:
    service = Service(router, client, store=store, name="shop", provide=[Shop()])
    app = FastAPI(lifespan=service.lifespan)
    app.mount("/approvals", ApprovalsPage(inbox, passwords={"ana": password}))

    def require_password(credentials: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> None:
        if not secrets.compare_digest(credentials.password.encode(), password.encode()):
            raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})

    authentication = [Depends(require_password)]
    page = Path(__file__).with_name("service.html").read_text()
    session_ids: dict[str, str] = {}  # by idempotency key; with several replicas, keep this in your database
    start_lock = anyio.Lock()

    @app.get("/", dependencies=authentication)
    async def get_home_page() -> HTMLResponse:
        return HTMLResponse(page)

    @app.post("/sessions", dependencies=authentication)
    async def start_session(
        text: Annotated[str, Body(embed=True, pattern=r"\S")], idempotency_key: Annotated[str | None, Header()] = None
    ) -> dict[str, str]:
        key = idempotency_key or secrets.token_hex()
        async with start_lock:
            if key not in session_ids:  # a retry after a lost response must not refund twice
                session = await client.create_session(agent_id, environment_id)
                await service.add(session["id"])
                await service.send(session["id"], text)
                session_ids[key] = session["id"]
        return {"id": session_ids[key]}

    @app.get("/sessions/{session_id}/events", dependencies=authentication)
    async def stream_events(session_id: str) -> Response:
        return EventFeed(service, session_id, "user.message", "agent.message", "agent.custom_tool_use")

    @app.get("/sessions/{session_id}/outcome", dependencies=authentication)
    async def get_outcome(session_id: str) -> dict[str, str]:
        try:
            outcome = await service.wait(session_id, timeout=60)
        except (SessionError, TimeoutError) as error:
            raise HTTPException(409, str(error)) from error
        return {"kind": type(outcome).__name__, "text": outcome.text}

    @app.get("/health")
    async def get_health() -> Response:
        is_healthy = service.health().ok
        return JSONResponse({"ok": is_healthy}, 200 if is_healthy else 503)

    return app


async def script(agent: Agent) -> None:
    """The script that replaces the model on the simulator."""
    await agent.say("The order came damaged, so I will refund it.")
    result = await agent.call("refund", {"order": "A-17", "cents": 4900})
    await agent.say(result.text if result.allowed else f"The refund was refused: {result.text}")


async def main(port: int) -> None:
    password = secrets.token_urlsafe(9)
    with tempfile.TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", port)) as listener:
        async with open_client(script) as client:
            agent_id, environment_id = await create_agent_and_environment(client, tools=router.tool_definitions())
            app = create_app(client, agent_id, environment_id, Path(directory) / "store.db", password)
            print(f"Open http://127.0.0.1:{listener.getsockname()[1]} as ana, with password {password}", flush=True)
            # Without a timeout, open event streams would block shutdown, and the service would never release sessions.
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
            await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    try:
        anyio.run(main, next((int(argument) for argument in sys.argv[1:] if argument.isdecimal()), 8000))
    except KeyboardInterrupt:
        print("Stopped")
