"""Runs support_desk.py in a subprocess, and plays its customer, its warehouse and two operators.

python examples/support_desk_demo.py [--live]
"""

import contextlib
import secrets
import socket
import sys
import tempfile
from pathlib import Path

import anyio
import httpx
from stage import create_agent_and_environment, serve_api

from session_handlers import Inbox

SYSTEM = (
    "For a damaged order, call inspect_return. Then ask the customer with ask_user whether they want a refund or a "
    "replacement. For a refund, call refund with the full price, and report the amount that was refunded."
)


@contextlib.asynccontextmanager
async def run_desk(listener, environment):
    command = [sys.executable, "-m", "uvicorn", "--factory", "support_desk:create_app", "--log-level", "warning"]
    command += ["--app-dir", Path(__file__).parent, "--fd", str(listener.fileno())]
    options = {"env": environment, "pass_fds": [listener.fileno()], "stdout": None, "stderr": None}
    async with await anyio.open_process(command, **options) as process:
        try:
            yield
        finally:
            process.terminate()


async def wait_for_first(list_items):
    with anyio.fail_after(300):
        while not (items := await list_items()):
            await anyio.sleep(0.1)
    return items[0]


async def play_ticket(listener, environment, http):
    async def send_message(text, key):
        response = await http.post("/tickets/ticket-42/messages", json={"text": text}, headers={"Idempotency-Key": key})
        return response.raise_for_status().json()["session_id"]

    async def list_inspections():
        return (await http.get("/inspections")).raise_for_status().json()

    async with run_desk(listener, environment):
        for _ in range(2):  # a webhook can arrive twice
            session_id = await send_message("Order A-17, for $49, came damaged. I sent it back.", "delivery-1")
        inspection = await wait_for_first(list_inspections)
    print("The desk restarts during the inspection.", flush=True)

    inbox = Inbox(environment["DESK_STORE"], name="desk")  # operators normally use the page at /approvals
    async with run_desk(listener, environment):
        report = {"report": "The lid is cracked. The rest is intact."}
        (await http.post(f"/inspections/{session_id}/{inspection['call_id']}", json=report)).raise_for_status()
        await wait_for_first(lambda: inbox.pending(kind="question"))
        await send_message("A refund, please.", "delivery-2")
        request = await wait_for_first(lambda: inbox.pending(kind="approval"))
        request = await inbox.allow(request.id, by="ana", updated_input=request.input | {"cents": 2000})
        print(request.status)
        print((await inbox.allow(request.id, by="bo", input_version=request.input_version)).status, flush=True)
        (await http.get(f"/sessions/{session_id}/outcome")).raise_for_status()


async def main():
    async with serve_api(script) as (client, environment):
        with tempfile.TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", 0)) as listener:
            token = secrets.token_urlsafe()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            http = httpx.AsyncClient(base_url=url, headers={"X-Token": token}, timeout=300, trust_env=False)
            async with http:
                agent_id, environment_id = await create_agent_and_environment(client, system=SYSTEM)
                environment |= {"DESK_AGENT": agent_id, "DESK_ENVIRONMENT": environment_id}
                environment |= {"DESK_STORE": f"{directory}/desk.db", "DESK_TOKEN": token}
                environment |= {f"DESK_PASSWORD_{name}": secrets.token_urlsafe() for name in ("ANA", "BO", "CY")}
                await play_ticket(listener, environment, http)


async def script(agent):
    """Replaces the model on the simulator."""
    report = await agent.call("inspect_return", {"order_id": "A-17"})
    await agent.call("ask_user", {"question": f"{report.text} Would you like a refund or a replacement?"})
    result = await agent.call("refund", {"order_id": "A-17", "cents": 4900})
    await agent.say(f"{result.text.partition('.')[0]}. Sorry about the lid.")


if __name__ == "__main__":
    anyio.run(main)
