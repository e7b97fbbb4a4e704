"""A mock server with scripted responses, for responses that the simulator never gives."""

import itertools
import json

import anyio
import httpx

from session_router import Client

KEY = "sk-test-0123456789"
MESSAGE = {"type": "user.message", "content": [{"type": "text", "text": "Go"}]}


class MockServer(httpx.MockTransport):
    """Returns `responses` in order, and repeats the last. Each is JSON, an exception or a response factory."""

    def __init__(self, *responses):
        super().__init__(self._handle_request)
        self._responses = responses or ({},)
        self.requests = []
        self.times = []
        self.close_count = 0

    def create_client(self, **options):
        return Client(**{"api_key": KEY, "base_url": "http://mock.invalid", "transport": self} | options)

    async def aclose(self):
        self.close_count += 1

    def _handle_request(self, request):
        response = self._responses[min(len(self.requests), len(self._responses) - 1)]
        self.requests.append(request)
        self.times.append(anyio.current_time())
        if isinstance(response, Exception):
            raise response
        return response() if callable(response) else httpx.Response(200, content=json.dumps(response))


class ChunkStream(httpx.AsyncByteStream):
    """A response body that counts the bytes that were read."""

    def __init__(self, chunks):
        self._chunks = iter(chunks)
        self.read_bytes = 0
        self.is_closed = False

    def __aiter__(self):
        return self

    async def __anext__(self):
        await anyio.lowlevel.checkpoint_if_cancelled()
        if (chunk := next(self._chunks, None)) is None:
            raise StopAsyncIteration
        self.read_bytes += len(chunk)
        return chunk

    async def aclose(self):
        self.is_closed = True


def build_response(*chunks, status=200, headers=None, body=None):
    return lambda: httpx.Response(status, headers=headers, stream=body or ChunkStream(chunks))


def create_endless_body(first_chunk=b"", repeated_chunk=b"x" * 2**20):
    return ChunkStream(itertools.chain([first_chunk], itertools.repeat(repeated_chunk)))


def encode_frame(event):
    return b"event: message\ndata: %b\n\n" % json.dumps(event).encode()


def build_agent_message(text, **fields):
    return {"type": "agent.message", "content": [{"type": "text", "text": text}], **fields}


async def stream_chunks(*chunks):
    async with MockServer(build_response(*chunks)).create_client() as client, client.stream_events("s") as stream:
        return [event async for event in stream]


async def list_events_from_body(body):
    async with MockServer(build_response(body)).create_client(max_retries=0) as client:
        return await client.list_events("s")


async def open_stream(client, session_id="s"):
    async with client.stream_events(session_id):
        pass


def compute_intervals(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]
