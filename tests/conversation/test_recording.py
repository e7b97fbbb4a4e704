"""Replays a recording of the live Messages API."""

import json
from pathlib import Path

import httpx
import pytest

from session_router import Client

TRACES = Path(__file__).parents[3] / "shared" / "traces"

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not TRACES.is_dir(), reason="../shared/traces is absent")]


@pytest.mark.parametrize("chunk_size", [7, 10_000])
async def test_requests_and_replies_match_the_recording(router, chunk_size):
    recorded_bodies = [json.loads(line) for line in (TRACES / "message-thread.requests.jsonl").read_text().splitlines()]
    streams = [file.read_bytes() for file in sorted(TRACES.glob("message-thread-*.sse"))]
    request_bodies = []

    async def iter_chunks(data):
        for offset in range(0, len(data), chunk_size):
            yield data[offset : offset + chunk_size]

    def handle_request(request):
        request_bodies.append(json.loads(request.content))
        return httpx.Response(200, content=iter_chunks(streams.pop(0)))

    async with Client(
        "key", base_url="http://recording.invalid", transport=httpx.MockTransport(handle_request)
    ) as client:
        conversation = router.conversation(
            client, model=recorded_bodies[0]["model"], max_tokens=128, system="Reply briefly."
        )
        first, second = [await conversation.send(request["messages"][0]["content"]) for request in recorded_bodies]
    assert request_bodies == recorded_bodies
    assert (first.text, second.text) == ("OK", "The number you asked me to remember is 579.")
    assert (second.stop_reason, second.usage.input_tokens, second.usage.output_tokens) == ("end_turn", 35, 14)
