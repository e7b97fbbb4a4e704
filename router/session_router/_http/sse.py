"""Splits a byte stream into server-sent events, in linear time."""

import codecs
import io

from ..events._decoding import MAX_EVENT_BYTES, create_event_size_error

_MAX_FRAME_BYTES = MAX_EVENT_BYTES + 1024


class FrameSplitter:
    """Operates on bytes, because text line splitters also break at U+2028, which JSON strings may contain."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []
        self._name = b""
        self._last_name_line = b"event:\n", b""
        """The last `event:` line and its value. Consecutive frames usually have the same one."""
        self._data: list[bytes] = []
        self._frame_bytes = 0  # accurate to within one chunk
        self._is_after_cr = False
        self._is_first_line = True

    def split_frames(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """Return the name and data of each frame that `chunk` completes."""
        if not chunk:
            return []
        if self._is_after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._is_after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = io.BytesIO(chunk).readlines()
        remainder = lines.pop() if lines and not chunk.endswith(b"\n") else b""
        if lines:
            if self._partial_line:
                lines[0] = b"".join([*self._partial_line, lines[0]])
                self._partial_line = []
            if self._is_first_line:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
                self._is_first_line = False
        if remainder:
            self._partial_line.append(remainder)

        frames = []
        name = self._name
        data = self._data
        name_line, last_name = self._last_name_line
        self._frame_bytes += len(chunk)
        for line in lines:
            if line == name_line:
                name = last_name
            elif line == b"\n":
                if data:
                    frames.append((name, data.pop() if len(data) == 1 else _take_joined_lines(data)))
                name = b""
            elif line.startswith(b"data: "):
                data.append(line[6:-1])
            elif line.startswith(b"event:"):
                name_line = line
                last_name = line[6:].strip()
                name = last_name
            elif line.startswith(b"data:"):
                data.append(line[5:-1])
        self._last_name_line = name_line, last_name
        self._name = name
        if frames or (lines and not data):  # comment lines do not count towards the limit
            self._frame_bytes = len(remainder)
        if self._frame_bytes > _MAX_FRAME_BYTES:
            raise create_event_size_error()
        return frames


def _take_joined_lines(lines: list[bytes]) -> bytes:
    text = b"\n".join(lines)
    lines.clear()
    return text
