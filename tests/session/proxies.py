"""HTTP transports that modify or delay the simulator's traffic."""

import json

import anyio
import httpx


class _RewrittenStream(httpx.AsyncByteStream):
    def __init__(self, stream, rewrite):
        self._stream = stream
        self._rewrite = rewrite

    def __aiter__(self):
        return self

    async def __anext__(self):
        lines = (await anext(self._stream)).split(b"\n")
        return b"\n".join(map(self._rewrite_line, lines))

    def _rewrite_line(self, line):
        if not line.startswith(b"data:"):
            return line
        return b"data: " + json.dumps(self._rewrite(json.loads(line.removeprefix(b"data:")))).encode()

    async def aclose(self):
        await self._stream.aclose()


class FieldRemovingTransport(httpx.AsyncBaseTransport):
    """Removes `field_name` from each event whose type starts with `type_prefix`, in streams, lists and replies."""

    def __init__(self, sim, type_prefix, field_name):
        self._sim = sim
        self._type_prefix = type_prefix
        self._field_name = field_name

    def _remove_field(self, event):
        if event.get("type", "").startswith(self._type_prefix):
            event.pop(self._field_name, None)
        return event

    async def handle_async_request(self, request):
        response = await self._sim.transport.handle_async_request(request)
        if "event-stream" in response.headers.get("content-type", ""):
            response.stream = _RewrittenStream(response.stream, self._remove_field)
        elif request.url.path.endswith("/events") and response.is_success:
            page = json.loads(await response.aread())
            return httpx.Response(200, json=page | {"data": list(map(self._remove_field, page["data"]))})
        return response


class SlowUplinkTransport(httpx.AsyncBaseTransport):
    """Delivers each request at `bytes_per_second`, even after a client timeout, as a socket buffer does."""

    def __init__(self, sim, task_group, bytes_per_second):
        self._sim = sim
        self._task_group = task_group
        self._bytes_per_second = bytes_per_second
        self.upload_count = 0

    async def handle_async_request(self, request):
        if request.method != "POST":
            return await self._sim.transport.handle_async_request(request)
        responses = []
        delivered = anyio.Event()

        async def deliver_request():
            await anyio.sleep(len(request.content) / self._bytes_per_second)
            responses.append(await self._sim.transport.handle_async_request(request))
            delivered.set()

        self.upload_count += 1
        self._task_group.start_soon(deliver_request)
        await delivered.wait()
        return responses[0]
