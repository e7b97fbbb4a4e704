"""`python -m benchmarks.conversations`: compare a conversation's turns and replays with the SDK's thread helper."""

import asyncio
import os
import platform
import statistics
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import anthropic
import httpx

from session_router import Client, Router

from .harness import isolate_environment, run_server
from .messages_server import LOSE_THREAD_PROMPT, MODEL

type SendText = Callable[[str], Awaitable[str]]

ROUND_COUNT = 7
TURNS_PER_ROUND = 50
REQUEST_FIELDS: dict[str, Any] = {"model": MODEL, "max_tokens": 1024, "system": "Reply briefly."}


class TurnCosts(NamedTuple):
    """The cost of a normal turn, and of a replay: a turn that resends the history after `thread_not_found`."""

    turn_ms: float
    turn_bytes: int
    replay_ms: float
    replay_bytes: int


def create_router_sender(client: Client, history: list[Any]) -> SendText:
    conversation = Router().conversation(client, messages=history, **REQUEST_FIELDS)

    async def send_text(text: str) -> str:
        return (await conversation.send(text)).text

    return send_text


def create_sdk_sender(client: anthropic.AsyncAnthropic, history: list[Any]) -> SendText:
    thread = client.beta.messages.thread(messages=history, **REQUEST_FIELDS)

    async def send_text(text: str) -> str:
        return str((await thread.send({"role": "user", "content": text})).content[0].text)

    return send_text


async def measure_turns(send_text: SendText, url: str) -> TurnCosts:
    async def measure_turn_ms(text: str) -> float:
        start_time = time.perf_counter()
        assert await send_text(text) == "OK"
        return 1000 * (time.perf_counter() - start_time)

    async with httpx.AsyncClient() as http_client:
        await send_text("Begin.")
        turn_ms = statistics.mean([await measure_turn_ms("Go on.") for _ in range(TURNS_PER_ROUND)])
        turn_bytes = (await http_client.get(url)).json()
        replay_ms = await measure_turn_ms(LOSE_THREAD_PROMPT)
        replay_bytes = (await http_client.get(url)).json()
    return TurnCosts(turn_ms, turn_bytes, replay_ms, replay_bytes)


async def print_comparison(url: str) -> None:
    print("| History | Side | Turn, ms | Bytes a turn | Replay, ms | Bytes replayed |\n" + "|---" * 6 + "|")
    async with (
        Client("key", base_url=url) as client,
        anthropic.AsyncAnthropic(api_key="key", base_url=url) as sdk_client,
    ):
        for turn_count in 10, 2000:
            block = {"type": "text", "text": "word " * 204}
            history = [{"role": role, "content": [block.copy()]} for role in ("user", "assistant") * turn_count]
            samples_by_side: dict[str, list[TurnCosts]] = {"SDK": [], "session-router": []}
            for round_index in range(1 + ROUND_COUNT):  # round 0 warms up imports and caches, and is discarded
                for side in sorted(samples_by_side, reverse=bool(round_index % 2)):
                    if side == "SDK":
                        send_text = create_sdk_sender(sdk_client, history)
                    else:
                        send_text = create_router_sender(client, history)
                    samples_by_side[side].append(await measure_turns(send_text, url))
            for side, samples in samples_by_side.items():
                median = TurnCosts(*map(statistics.median, zip(*samples[1:], strict=True)))
                print(
                    f"| {turn_count:,} turns | {side} | {median.turn_ms:.2f} | {median.turn_bytes:,} "
                    f"| {median.replay_ms:.1f} | {median.replay_bytes:,} |"
                )


def main() -> None:
    print(f"Python {platform.python_version()}, anthropic {version('anthropic')}; {os.cpu_count()} cores.\n")
    with isolate_environment(), run_server("benchmarks.messages_server") as url:
        asyncio.run(print_comparison(url))


if __name__ == "__main__":
    main()
