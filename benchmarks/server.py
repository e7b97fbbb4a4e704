"""A minimal sessions API on loopback, which streams events that were encoded before timing started.

`POST /trials` creates a session, its first `user.message` starts the stream, and `GET /trials/ID` returns its
statistics. `ID-1`, `ID-2` and so on are sessions without events, whose requests are counted for session `ID`.
"""

import asyncio
import contextlib
import gc
import ssl
import sys
import time
import uuid
from collections import defaultdict
from urllib.parse import parse_qsl

import attrs
from msgspec import Raw, json

from . import workloads
from .harness import serve_until_stdin_closes
from .script import Script, build_script
from .workloads import JsonObject

_PAGE_SIZE = 1000
_STREAM_HEADERS = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@attrs.define
class SessionStats:
    """The response body of `GET /trials/ID`."""

    request_count: int = 0
    listed_event_count: int = 0
    open_stream_count: int = 0
    answered_ids: list[str] = attrs.Factory(list)
    """The call id of each answer received, or an empty string for an incorrect answer."""
    latencies: list[float] = attrs.Factory(list)


class Session:
    """Plays one script. A `stream_key` is a child's thread id, the suffix of `ID-N`, or None for the primary thread."""

    def __init__(self, script: Script) -> None:
        self.id = f"sesn_{uuid.uuid4().hex}"
        self.stats = SessionStats()
        self._script = script
        self._histories: dict[str | None, list[Raw]] = defaultdict(list)
        self._streams: dict[str | None, asyncio.StreamWriter] = {}
        self._stream_opened = asyncio.Event()
        self._script_task: asyncio.Task[None] | None = None
        self._sent_call_count = 0
        self._all_answered = asyncio.Event()
        self._last_answer_time = 0.0
        if script.config.is_history_only:
            self._histories[None] = [event for burst in script.bursts for batch in burst for event in batch.history]

    def open_stream(self, stream_key: str | None, writer: asyncio.StreamWriter) -> bytes:
        self._streams[stream_key] = writer
        self._stream_opened.set()
        return _STREAM_HEADERS

    def list_events(self, stream_key: str | None, query: str) -> bytes:
        history = self._histories[stream_key]
        start = int(dict(parse_qsl(query)).get("page", 0))
        end = start + _PAGE_SIZE
        events = history[start:end]
        self.stats.listed_event_count += len(events)
        return _encode_response({"data": events, "next_page": str(end) if end < len(history) else None})

    def receive_events(self, events: list[JsonObject], arrival_time: float) -> bytes:
        for event in events:
            if event["type"] != "user.message":
                self.stats.answered_ids.append(workloads.get_answered_call_id(event))
            elif not self._script_task:
                self.stats.open_stream_count = sum(not stream.is_closing() for stream in self._streams.values())
                self._script_task = asyncio.create_task(self._play_script())
        if len(self.stats.answered_ids) == self._sent_call_count:
            self._last_answer_time = arrival_time
            self._all_answered.set()
        return _encode_response({"data": list(map(workloads.build_echo, events))})

    async def _play_script(self) -> None:
        for burst in self._script.bursts:
            for batch in burst:
                while batch.thread_id not in self._streams:
                    self._stream_opened.clear()
                    await self._stream_opened.wait()
                self._histories[batch.thread_id] += batch.history
                self._sent_call_count += len(batch.call_ids)
                self._all_answered.clear()
                send_time = time.perf_counter()
                self._streams[batch.thread_id].write(batch.stream_bytes)
                # The client disconnects early if it has already listed the remaining events.
                with contextlib.suppress(ConnectionError):
                    await self._streams[batch.thread_id].drain()
                if batch.call_ids:
                    await self._all_answered.wait()
                    self.stats.latencies.append(self._last_answer_time - send_time)
            await asyncio.sleep(self._script.config.burst_interval)


class Server:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).decode()
                content_length = headers.lower().partition("\r\ncontent-length:")[2].partition("\r")[0]
                body = await reader.readexactly(int(content_length or 0))
                method, target, _ = headers.split(" ", 2)
                writer.write(self._handle_request(method, target, body, writer))

    def _handle_request(self, method: str, target: str, body: bytes, writer: asyncio.StreamWriter) -> bytes:
        arrival_time = time.perf_counter()
        path, _, query = target.partition("?")
        match method, *path.strip("/").split("/"):
            case "POST", "trials":
                script = build_script(body)
                session = Session(script)
                self._sessions[session.id] = session
                gc.freeze()  # so that garbage collection does not traverse the script while a side is timed
                return _encode_response({"id": session.id, "event_ids": script.event_ids, "call_ids": script.call_ids})
            case "GET", "trials", session_id:
                return _encode_response(self._sessions.pop(session_id).stats)
            case _, "v1", "sessions", session_id, *route:
                base_id, _, suffix = session_id.partition("-")
                session = self._sessions[base_id]
                session.stats.request_count += 1
                agent = {"name": workloads.PRIMARY_AGENT_NAME}
                match method, *route:
                    case "POST", "events":
                        return session.receive_events(json.decode(body)["events"], arrival_time)
                    case "GET", "events", "stream":
                        return session.open_stream(suffix or None, writer)
                    case "GET", "threads", thread_id, "stream":
                        return session.open_stream(thread_id, writer)
                    case "GET", "events":
                        return session.list_events(suffix or None, query)
                    case "GET", "threads", thread_id, "events":
                        return session.list_events(thread_id, query)
                    case "GET", "threads":
                        return _encode_response({"data": [{"id": workloads.PRIMARY_THREAD_ID, "agent": agent}]})
                    case ("GET",):
                        return _encode_response({"id": session_id, "type": "session", "status": "idle", "agent": agent})
        raise NotImplementedError(f"The benchmark server has no route for {method} {path}")


def _encode_response(value: object) -> bytes:
    body = json.encode(value)
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


async def main(certificate: str | None = None) -> None:
    """Serve over TLS if `certificate` is the path of a PEM file with a certificate and its key."""
    context = None
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
    listener = await asyncio.start_server(Server().handle_connection, "127.0.0.1", 0, backlog=2048, ssl=context)
    await serve_until_stdin_closes(listener, "https" if context else "http")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
