"""The same router in a loop of your own on the Messages API, with replies printed as they stream."""

import anyio
from stage import MODEL, open_client

from session_router import Router, events
from session_router.testing import Says

router = Router()


@router.tool
async def lookup_order(order_id: str) -> str:
    """Look an order up by its id."""
    return f"Order {order_id} has shipped."


@router.on(events.Preview)
async def print_preview(preview: events.Preview, ctx):
    print(preview.delta, end="" if preview.state == "streaming" else "\n", flush=True)


async def main():
    replies = [Says(Says.call("lookup_order", {"order_id": "7"})), "It has shipped.", "You are welcome."]
    async with open_client(replies=replies) as client:
        conversation = router.conversation(client, model=MODEL, max_tokens=1024, system="Be brief.")
        await conversation.send("Where is order 7?")
        await conversation.send("Thanks")
        print(conversation.traffic)


if __name__ == "__main__":
    anyio.run(main)
