"""Runs `shop.py` through one refund.

With `--live` it posts to Slack, given SLACK_TOKEN, SLACK_SIGNING_SECRET, SLACK_CHANNEL and SLACK_APPROVER, and
receives the click on port 8000. Otherwise a fake Slack server on loopback clicks Allow.
"""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from urllib.parse import urlencode

import anyio
import httpx
import uvicorn
from fastapi import Request
from slack_sdk.signature import SignatureVerifier
from stage import IS_LIVE, create_session

SLACK_VARIABLES = ("SLACK_TOKEN", "SLACK_SIGNING_SECRET", "SLACK_CHANNEL", "SLACK_APPROVER")


async def main():
    import shop  # imported after chdir, so that its audit log is created in the temporary directory

    listener = socket.create_server(("127.0.0.1", 8000 if IS_LIVE else 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    token, secret, channel, approver = (os.environ[name] if IS_LIVE else name for name in SLACK_VARIABLES)
    slack_settings = {"token": token, "signing_secret": secret, "channel": channel, "approvers": [approver]}

    async with (
        create_session(script, tools=shop.policy.tool_config(shop.router.tool_definitions())) as (client, session_id),
        httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http,
        anyio.create_task_group() as tasks,
    ):
        app = shop.create_app(client, **slack_settings, **({} if IS_LIVE else {"base_url": f"{url}/fake-slack/"}))

        async def click_button(button):
            payload = {
                "type": "block_actions",
                "user": {"id": approver},
                "channel": {"id": channel},
                "actions": [button],
            }
            body = urlencode({"payload": json.dumps(payload)})
            timestamp = str(int(time.time()))
            signature = SignatureVerifier(secret).generate_signature(timestamp=timestamp, body=body)
            await http.post(
                "/slack", content=body, headers={"x-slack-request-timestamp": timestamp, "x-slack-signature": signature}
            )

        async def handle_slack_request(request: Request):
            for block in (await request.json())["blocks"]:
                if block["type"] == "actions":
                    print("Slack shows the request, and a user clicks Allow")
                    tasks.start_soon(click_button, block["elements"][0])
            return {"ok": True, "channel": channel, "ts": "1.0"}

        if not IS_LIVE:
            app.post("/fake-slack/{method}")(handle_slack_request)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        tasks.start_soon(server.serve, [listener])
        print((await http.post(f"/sessions/{session_id}/messages", params={"text": "Refund order 7."})).json())
        server.should_exit = True
    print(await anyio.Path("audit.jsonl").read_text())


async def script(agent):
    await agent.call("lookup_order", {"order_id": "7"})
    refund_result = await agent.call("refund", {"order_id": "7"})
    await agent.call("email_customer", {"order_id": "7", "text": refund_result.text})
    await agent.say(refund_result.text)


if __name__ == "__main__":
    if IS_LIVE and (missing := [name for name in SLACK_VARIABLES if not os.environ.get(name)]):
        sys.exit(f"With --live, set {', '.join(missing)}.")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        anyio.run(main)
