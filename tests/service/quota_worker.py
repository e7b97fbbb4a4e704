"""A replica with a quota, which prints each run and each closed call.

Arguments: the base URL, the store's location, and the ids of the sessions to route.
"""

import sys

import anyio

from session_handlers import Quota
from session_router import Client, Router, Service

base_url, store, *session_ids = sys.argv[1:]
router = Router()
router.include(
    Quota("refund", limit=1000, window=3600, sum_field="cents", key=lambda call, ctx: call.input["customer"])
)


@router.tool
async def refund(customer: str, cents: int):
    print("run", customer, flush=True)


@router.on_call_closed
async def print_status(closed, ctx):
    print("closed", closed.status, flush=True)


async def main():
    # With its own name, this replica routes exactly these sessions. All the names share the store's quotas.
    async with (
        Client(api_key="test", base_url=base_url) as client,
        Service(router, client, store=store, name=session_ids[0]) as service,
    ):
        for session_id in session_ids:
            await service.add(session_id)
        await anyio.sleep_forever()


anyio.run(main)
