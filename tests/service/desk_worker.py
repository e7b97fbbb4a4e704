"""A process that routes a job, a question and a refund, and sends itself SIGKILL at a named point."""

import os
import signal
import sys

import anyio
import httpx

from session_handlers import Inbox, Questions
from session_router import Call, Client, Defer, Escalate, Router, Service
from session_router._store import store

base_url, session_id, location, log_path, kill_point = sys.argv[1:]
inbox = Inbox(location, name="desk", poll=0.05)
router = Router()
router.include(inbox, Questions(inbox))
send_request = httpx.AsyncClient.send


def record_point(point):
    with open(log_path, "a") as log:
        print(point, file=log)
    if point == kill_point:
        os.kill(os.getpid(), signal.SIGKILL)


async def send_unless_killed(http, request, **options):
    if kill_point == "post" and b"user.custom_tool_result" in request.content:
        record_point("post")
    return await send_request(http, request, **options)


async def recover_job(call, ctx):
    return Defer(timeout=600)


@router.tool(recover=recover_job)
async def start_job() -> Defer:
    return Defer(timeout=600)


@router.tool
async def refund(cents: int) -> str:
    return f"Refunded {cents}"


@router.approver(tool="refund")
async def escalate_refund(call, ctx):
    return Escalate("A large refund", approvers=["ana", "bo"], required_approvals=2)


@router.middleware
async def record_return(item, ctx, call_next):
    result = await call_next()
    if isinstance(item, Call) and isinstance(result, Defer | str):
        record_point(item.name)
    return result


@inbox.on_request
async def record_request(request):
    if request.kind == "approval":
        record_point("hook")


async def run_service():
    async with (
        Client(api_key="test", base_url=base_url) as client,
        Service(router, client, store=location, name="desk", lease=2) as service,
    ):
        await service.add(session_id)
        await service.send(session_id, "Go", idempotency_key="first")
        await anyio.sleep_forever()


store.LEASE = 1.0  # the next process waits this long for the claim of a killed one
httpx.AsyncClient.send = send_unless_killed
anyio.run(run_service, backend="trio")
