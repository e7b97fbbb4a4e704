"""Routes one session until it is killed. Arguments: the base URL, the session id and the store location."""

import sys

import anyio

from session_handlers import Inbox
from session_router import Client, Escalate, Router

base_url, session_id, store = sys.argv[1:]
router = Router()


@router.approver
async def escalate_call(call, ctx):
    return Escalate(timeout=900)


router.include(Inbox(store, poll=0.05))


async def main():
    async with Client(api_key="test", base_url=base_url) as client, router.attach(client, session_id, store=store):
        await anyio.sleep_forever()


anyio.run(main)
