"""`replay` of events that are wrapped in other objects."""

import json

import pytest

from .test_replay import JSONL, RECORDING

pytestmark = pytest.mark.anyio

SESSION = {"type": "session", "id": "sesn_1"}
WRAPPED_RECORDINGS = {
    "export": json.dumps({"session": SESSION, "events": RECORDING}, indent=2),
    "session with events": json.dumps(SESSION | {"events": RECORDING}),
    "export of a page": json.dumps({"session": SESSION, "events": {"data": RECORDING, "next_page": None}}),
    "array of pages": json.dumps([{"data": RECORDING[:3]}, {"data": RECORDING[3:]}]),
    "watch --json": "".join(json.dumps({"thread": "sthr_1", "event": event}) + "\n" for event in RECORDING)
    + json.dumps({"session": "sesn_1", "outcome": "Done"}),
}


async def run_replay(offline_shell, text, status=0):
    return await offline_shell("replay", "--policy", "policy.toml", "-", input=text.encode(), status=status)


@pytest.mark.parametrize("name", WRAPPED_RECORDINGS)
async def test_wrapped_events_produce_the_same_report(offline_shell, name):
    assert await run_replay(offline_shell, WRAPPED_RECORDINGS[name]) == await run_replay(offline_shell, JSONL)


@pytest.mark.parametrize("text", ['{"history": []}', '{"type": "session"}', "id,type\n1,agent.message\n"])
async def test_unsupported_format_error_lists_supported_formats(offline_shell, text):
    assert 'JSON array, an object with the events under "events"' in await run_replay(offline_shell, text, status=1)
