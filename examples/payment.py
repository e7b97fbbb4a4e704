"""A payment is interrupted after the charge and before its result. The next attach recovers it, and charges once."""

import anyio
from stage import create_session

from session_router import Call, Context, Router

router = Router()
provider_receipts = {}  # simulates your payment provider's records, by idempotency key
charge_started = anyio.Event()


async def find_charge(call: Call, ctx: Context):
    return provider_receipts.get(call.idempotency_key)  # None tells the model that the outcome is unknown


@router.tool(key="order_id", recover=find_charge)  # the key also deduplicates repeated calls
async def charge(order_id: str, cents: int, call: Call) -> str:
    """Charge the customer for an order."""
    print(f"Charging {cents} cents")
    provider_receipts[call.idempotency_key] = f"Receipt for order {order_id}"
    charge_started.set()
    await anyio.sleep(60)  # the provider is slow to reply
    return provider_receipts[call.idempotency_key]


async def main():
    async with create_session(script, tools=router.tool_definitions()) as (client, session_id):
        # With grace=0, detaching cancels the tool as a crash would. After a real crash, the takeover takes 15 s.
        async with router.attach(client, session_id, grace=0) as session:
            await session.send("Charge 500 cents for order 7.")
            with anyio.fail_after(120):  # a real agent may decide not to charge
                await charge_started.wait()
        print("Crashed; attaching again")
        async with router.attach(client, session_id) as session:
            print((await session.wait()).text)


async def script(agent):
    receipts = [(await agent.call("charge", {"order_id": "7", "cents": 500})).text for _ in range(2)]
    await agent.say(f"Asked twice, and got: {receipts}")


if __name__ == "__main__":
    anyio.run(main)
