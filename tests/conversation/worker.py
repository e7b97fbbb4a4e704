"""A process that is killed in the middle of a turn. Arguments: base URL, store, and `tool` or `approval`."""

import os
import signal
import sys

import anyio

from session_router import Allow, Client, Router
from session_router._store import store as store_module

base_url, store, kill_step = sys.argv[1:]
store_module.LEASE = 0.1  # so that the test does not wait for the default lease
router = Router()


def kill_process_at(current_step):
    if kill_step == current_step:
        os.kill(os.getpid(), signal.SIGKILL)


@router.tool(permission="ask")
async def work():
    kill_process_at("tool")


@router.approver
async def allow_call(call, ctx):
    kill_process_at("approval")
    return Allow()


async def main():
    async with Client(api_key="simulated-key", base_url=base_url) as client:
        await router.conversation(client, model="claude-sonnet-5", max_tokens=100, id=kill_step, store=store).send("a")


anyio.run(main)
