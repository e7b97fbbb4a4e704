"""Queues that never block their writer and never lose an item: beyond a memory limit they spill to disk."""

import contextlib
import pickle
import tempfile
from array import array
from collections import deque
from collections.abc import Sequence
from typing import IO, Any

from ..errors import LimitError

MAX_QUEUE_BYTES = 32 * 2**20
MAX_BACKLOG_BYTES = 4 * 2**30
ITEM_OVERHEAD_BYTES = 400
"""The approximate memory that an item uses in addition to its JSON."""
_BLOCK_BYTES = 32 * 1024
_PAGE_BYTES = 4096


def estimate_memory_bytes(items: Sequence[object]) -> int:
    """Estimate the bytes of memory that `items` use: an event's JSON, and as much again for its decoded fields."""
    return 2 * sum([len(getattr(item, "_json", "")) for item in items]) + ITEM_OVERHEAD_BYTES * len(items)


class Spool:
    """The memory budget and the overflow file that one session's queues share.

    The file is allocated in reusable pages, so its size depends on the backlog and not on the total traffic.
    """

    def __init__(self, max_memory_bytes: int, max_disk_bytes: int) -> None:
        self.free_memory_bytes = max_memory_bytes
        self._max_disk_bytes = max_disk_bytes
        self._file: IO[bytes] | None = None
        self._page_count = 0
        self._free_pages = array("Q")

    @property
    def available_bytes(self) -> int:
        """The bytes available for items that are never written to disk. 0 while the overflow file is in use."""
        return 0 if self._page_count else self.free_memory_bytes

    def write_items(self, items: object) -> Sequence[int]:
        # Pickle is safe here: the file has no name, and only this process can reach it.
        block = pickle.dumps(items)
        pages = array("Q")
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="session-router-")  # noqa: SIM115
            for start in range(0, len(block), _PAGE_BYTES):
                pages.append(self._free_pages.pop() if self._free_pages else self._allocate_page())
                self._file.seek(pages[-1] * _PAGE_BYTES)
                self._file.write(block[start : start + _PAGE_BYTES])
            self._file.flush()
        except OSError as error:
            raise LimitError(
                f"The observer backlog cannot be written to disk ({error}). "
                "Free disk space, or set TMPDIR to another directory."
            ) from error
        return pages

    def read_items(self, pages: Sequence[int]) -> Any:
        assert self._file is not None
        block = bytearray()
        for page in pages:
            self._file.seek(page * _PAGE_BYTES)
            block += self._file.read(_PAGE_BYTES)
        self.free_pages(pages)
        return pickle.loads(block)  # ignores the unused end of the last page

    def free_pages(self, pages: Sequence[int]) -> None:
        self._free_pages.extend(pages)
        if len(self._free_pages) == self._page_count:
            self.close()

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # close() retries a failed write
                self._file.close()
        self._file = None
        self._page_count = 0
        self._free_pages = array("Q")

    def _allocate_page(self) -> int:
        if (self._page_count + 1) * _PAGE_BYTES > self._max_disk_bytes:
            raise LimitError(
                f"The observer backlog exceeds {self._max_disk_bytes} bytes on disk. "
                "Make the observers faster, or raise attach(max_backlog_bytes=...)."
            )
        self._page_count += 1
        return self._page_count - 1


class Backlog[T]:
    """First in, first out: `_head` in memory, then blocks on disk, then a `_tail` that is not yet a block."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._head: deque[tuple[T, int]] = deque()
        self._spilled: deque[Sequence[int]] = deque()
        self._tail: list[tuple[T, int]] = []
        self._tail_bytes = 0
        self.length = 0

    def put_item(self, item: T, size: int) -> None:
        self.length += 1
        spool = self._spool
        if not (self._tail or self._spilled) and (size <= spool.free_memory_bytes or not self._head):
            spool.free_memory_bytes -= size
            self._head.append((item, size))
            return
        self._tail.append((item, size))
        self._tail_bytes += size
        if self._tail_bytes >= _BLOCK_BYTES:
            self._spilled.append(spool.write_items(self._tail))
            self._tail = []
            self._tail_bytes = 0

    def take_item(self) -> T:
        if not self._head:
            self._refill_head()
        item, size = self._head.popleft()
        self._spool.free_memory_bytes += size
        self.length -= 1
        return item

    def clear(self) -> None:
        self._spool.free_memory_bytes += sum(size for _, size in self._head)
        for pages in self._spilled:
            self._spool.free_pages(pages)
        self._head = deque()
        self._spilled = deque()
        self._tail = []
        self._tail_bytes = 0
        self.length = 0

    def _refill_head(self) -> None:
        if self._spilled:
            items = self._spool.read_items(self._spilled.popleft())
        else:
            items = self._tail
            self._tail = []
            self._tail_bytes = 0
        self._head.extend(items)
        self._spool.free_memory_bytes -= sum(size for _, size in items)
