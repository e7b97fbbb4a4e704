"""The lower bound on cost: httpx splits frames, decodes them to dicts, and answers a chunk's calls in one request."""

import contextlib
import io
from collections.abc import AsyncIterator
from functools import partial

import httpx
from msgspec import json

from ..trial import Trial
from ..workloads import USER_MESSAGE, build_expected_answer
from . import ClientOperations

_SSL_CONTEXT = httpx.create_ssl_context()


class BareHttpxSide:
    name = "Bare httpx"
    import_statement = "import httpx, msgspec"

    async def process_stream(self, trial: Trial) -> None:
        path = _build_events_path(trial.session_id)
        pending_chunks = []
        async with _create_client(trial) as client, _open_stream(trial, trial.session_id) as stream:
            trial.start_timer()
            await client.post(path, json={"events": [USER_MESSAGE]})
            async for chunk in stream.aiter_bytes():
                pending_chunks.append(chunk)
                if b"\n" not in chunk:
                    continue
                lines = io.BytesIO(b"".join(pending_chunks)).readlines()  # much faster than `split` on a long line
                pending_chunks = [] if chunk.endswith(b"\n") else [lines.pop()]
                answers = []
                for event in [json.decode(line[6:]) for line in lines if line[:6] == b"data: "]:
                    trial.record_event(event["id"])
                    if "evaluated_permission" in event and (answer := build_expected_answer(event)):
                        answers.append(answer)
                if answers:
                    await client.post(path, json={"events": answers})
                if trial.completed.is_set():
                    return

    async def read_history(self, trial: Trial) -> None:
        path = _build_events_path(trial.session_id)
        trial.start_timer()
        async with _create_client(trial) as client, _open_stream(trial, trial.session_id):
            cursor = "0"
            while cursor:
                page = json.decode((await client.get(path, params={"page": cursor})).content)
                for event in page["data"]:
                    trial.record_event(event["id"])
                cursor = page["next_page"]

    @contextlib.asynccontextmanager
    async def open_client(self, trial: Trial) -> AsyncIterator[ClientOperations]:
        async with _create_client(trial) as client:
            post_message = partial(client.post, _build_events_path(trial.session_id), json={"events": [USER_MESSAGE]})
            yield ClientOperations(partial(_open_stream, trial), post_message)


def _create_client(trial: Trial) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=trial.url, verify=trial.ssl_context or _SSL_CONTEXT, timeout=None)


@contextlib.asynccontextmanager
async def _open_stream(trial: Trial, session_id: str) -> AsyncIterator[httpx.Response]:
    async with (
        _create_client(trial) as client,
        client.stream("GET", f"{_build_events_path(session_id)}/stream") as response,
    ):
        yield response


def _build_events_path(session_id: str) -> str:
    return f"/v1/sessions/{session_id}/events"
