"""The smallest router: one tool, one turn."""

import anyio
from stage import create_session

from session_router import Router

router = Router()


@router.tool
async def lookup_order(order_id: str) -> str:
    """Look an order up by its id."""
    return f"Order {order_id} has shipped."


async def main():
    async with (
        create_session(script, tools=router.tool_definitions()) as (client, session_id),
        router.attach(client, session_id) as session,
    ):
        print((await session.run("Where is order 7?")).text)


async def script(agent):
    await agent.say((await agent.call("lookup_order", {"order_id": "7"})).text)


if __name__ == "__main__":
    anyio.run(main)
