"""One connection's server-sent events."""

import math
from collections.abc import Callable, Collection
from typing import Literal

import anyio
from anyio.lowlevel import checkpoint

from .protocol import ConnectionLost, HttpError, JsonObject, encode_json
from .runtime import ChangeNotifier, SimRuntime

type CutMode = Literal["clean", "mid_frame", "error", "reset"]

_HEARTBEATS = {"comment": b": heartbeat\n\n", "ping": b'event: ping\ndata: {"type":"ping"}\n\n'}
_FRAMES_PER_READ = 256


def encode_frame(name: str, data: JsonObject) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode_json(data))


class Stream:
    """An open server-sent event stream.

    Attributes:
        session_id: The id of its session.
        thread_id: The id of its thread.
        previews: The event types that the client requested in `event_deltas`.
        stalled: Whether `stall` was called.
    """

    def __init__(
        self,
        runtime: SimRuntime,
        session_id: str,
        thread_id: str,
        previews: Collection[str],
        on_close: Callable[[Stream], None],
    ) -> None:
        self.session_id = session_id
        self.thread_id = thread_id
        self.previews = previews
        self.stalled = False
        self._runtime = runtime
        self._on_close = on_close
        self._unread_frames = [b": connected\n\n"]
        self._readable = ChangeNotifier()
        self._cut_mode: CutMode | None = None
        self._expiry_time = runtime.get_time() + (runtime.quirks.max_stream_age or math.inf)

    def write(self, data: bytes) -> None:
        """Send raw bytes.

        Args:
            data: The bytes, which need not be a complete frame.
        """
        if self.stalled or self._cut_mode:
            return
        self._unread_frames.append(data)
        self._readable.notify_waiters()
        if len(self._unread_frames) > (self._runtime.quirks.max_unread_frames or math.inf):
            self._unread_frames.clear()
            self.cut("reset")

    def send(self, event: JsonObject) -> None:
        """Send an event on this stream only.

        Args:
            event: The event to encode as a frame.
        """
        is_named_by_type = self._runtime.quirks.frame_names == "type"
        self.write(encode_frame(str(event.get("type")) if is_named_by_type else "message", event))

    def cut(self, how: CutMode = "clean") -> None:
        """End the stream.

        Args:
            how: "clean" closes it normally, "mid_frame" drops the connection inside a frame, "error" sends an `error`
                frame first, and "reset" drops the connection.
        """
        if self.stalled or self._cut_mode:
            return
        if how == "error":
            self.write(encode_frame("error", HttpError("Overloaded", 529).build_body()))
        elif how == "mid_frame":
            self.write(b'event: message\ndata: {"type":"agent.message","content":[{"te')
        self._cut_mode = how
        self._readable.notify_waiters()
        self.close()

    def stall(self) -> None:
        """Stop sending, but keep the connection open, as when a network drops packets."""
        self.stalled = True

    def close(self) -> None:
        """Remove the stream from `Simulator.streams`."""
        self._on_close(self)
        self._runtime.changed.notify_waiters()

    async def read(self) -> bytes:
        """Return the next chunk for the client, or empty bytes after a normal close.

        Raises:
            ConnectionLost: The connection was dropped.
        """
        await checkpoint()
        while not self._unread_frames and not self._cut_mode:
            await self._wait_for_data()
        if not self._unread_frames and self._cut_mode in ("mid_frame", "reset"):
            raise ConnectionLost
        chunk = b"".join(self._unread_frames[:_FRAMES_PER_READ])
        del self._unread_frames[:_FRAMES_PER_READ]
        return chunk

    async def _wait_for_data(self) -> None:
        quirks = self._runtime.quirks
        if self.stalled:
            await anyio.sleep_forever()
        remaining_lifetime = self._expiry_time - self._runtime.get_time()
        heartbeat_delay = quirks.heartbeat_interval if quirks.heartbeat else math.inf
        with anyio.move_on_after(min(remaining_lifetime, heartbeat_delay)) as scope:
            await self._readable.wait_for_change()
        if scope.cancelled_caught:
            if quirks.heartbeat and heartbeat_delay < remaining_lifetime:
                self.write(_HEARTBEATS[quirks.heartbeat])
            else:
                self.cut()
