"""A process that routes one session until it is killed, and prints what it does.

Arguments: the base URL, the session id, the store's location, and the failure mode.
"""

import os
import resource
import signal
import sys

import anyio

from session_router import Call, Client, Deny, Router

base_url, session_id, store, mode = sys.argv[1:]
router = Router()


def kill_process_at(step):
    if mode == step:
        os.kill(os.getpid(), signal.SIGKILL)


def charge(order: str, call: Call):
    print("started", call.id, flush=True)
    kill_process_at("running")
    if mode in ("blocks", "detaches"):
        sys.stdin.readline()
    return f"receipt for {order}"


async def charge_on_the_loop(order: str, call: Call):
    return charge(order, call)


router.tool(charge_on_the_loop if mode == "blocks" else charge, name="charge")


@router.approver
async def deny_call(call, ctx):
    return Deny(f"Denied by a process in mode {mode}")


@router.middleware
async def kill_before_tool(item, ctx, call_next):
    kill_process_at("claimed")
    await call_next()


async def main():
    async with Client(api_key="test", base_url=base_url) as client:
        async with router.attach(client, session_id, store=store, grace=0):
            if mode == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            print("attached", flush=True)
            with anyio.open_signal_receiver(signal.SIGUSR1) as signals:
                await anext(signals)
        print("detached", flush=True)
        await anyio.sleep_forever()


anyio.run(main)
