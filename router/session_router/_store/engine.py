"""Runs SQL in a worker thread, and commits concurrent operations in one transaction."""

import contextlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from operator import itemgetter
from typing import Any

import anyio
from anyio.lowlevel import EventLoopToken, checkpoint, current_token
from attrs import define, field

from .._backoff import compute_backoff
from .._logging import Log
from ..errors import StoreError
from . import schema
from .databases import MEMORY_LOCATION, Database
from .worker import Worker

type BulkFunction[A, T] = Callable[[Database, list[A]], list[T]]
"""Returns one result for each argument. It must be idempotent."""
type Operation = tuple[BulkFunction[Any, Any], Any]

RETRY_TIMEOUT = 15.0
"""Seconds for which a locked or unreachable database is retried."""


class StoreUnavailableError(StoreError):
    """A transient failure, such as a lock timeout or a lost connection."""


@define
class _CommitBatch:
    token: EventLoopToken
    committed: anyio.Event
    operations: list[Operation] = field(factory=list)
    is_durable: bool = False
    results: list[Any] = field(factory=list)
    """The return value or the exception of each operation."""


def _call_functions(db: Database, functions: list[Callable[[Database], Any]]) -> list[Any]:
    return [function(db) for function in functions]


class Engine:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.is_in_memory = db.name == MEMORY_LOCATION
        self._is_migrated = False
        self._connection_lock = threading.Lock()
        self._worker = Worker(on_idle=self._scrub_log)
        self._open_batch: _CommitBatch | None = None
        self._submitted_batches: deque[_CommitBatch] = deque()
        self.last_error: str | None = None
        """The transient failure that is being retried."""
        # A client that is never closed never releases its store. The finalizer takes no lock: the garbage collector
        # may run it in any thread, and an engine is reachable while one of its methods holds `_connection_lock`.
        weakref.finalize(self, db.close).atexit = False

    def run_operation[T](self, function: Callable[[Database], T], *, durable: bool = False) -> Awaitable[T]:
        """Commit `function`, which must be idempotent. Only the delays between attempts can be cancelled."""
        return self.run_in_bulk(_call_functions, function, durable=durable)

    async def run_in_bulk[A, T](self, function: BulkFunction[A, T], argument: A, *, durable: bool = False) -> T:
        """Like `run_operation`, but concurrent callers of `function` share one call to it."""
        token = self._open_batch.token if self._open_batch else current_token()
        deadline = token.backend_class.current_time() + RETRY_TIMEOUT
        for failure_count in itertools.count():
            try:
                result: T = await self._join_batch((function, argument), durable, token)
                self.last_error = None
                return result
            except StoreUnavailableError as error:
                self.last_error = str(error)
                if anyio.current_time() >= deadline:
                    raise
                if failure_count == 1:  # the first failure may be only a stale connection
                    Log().warning("the store is unavailable; trying again", reason=str(error))
            await anyio.sleep(compute_backoff(failure_count, initial_delay=0.05, max_delay=2))
        raise AssertionError

    def commit_blocking(self, function: Callable[[Database], None]) -> None:
        """Commit `function` in the calling thread, with no retry."""
        self._commit_operations([(_call_functions, function)], durable=False)

    def _commit_operations(self, operations: list[Operation], durable: bool) -> list[Any]:
        """Run `operations` in one transaction and return their results. Blocks, and is thread-safe."""
        db = self.db
        with self._connection_lock:
            try:
                db.begin_transaction(durable=durable)
                if not self._is_migrated:
                    schema.apply_migrations(db, schema.RECORD_MIGRATIONS)
                results = []
                for function, group in itertools.groupby(operations, itemgetter(0)):
                    results += function(db, [argument for _, argument in group])
                db.commit()
            except BaseException as error:
                self._close_connection()  # rolls the transaction back
                if not isinstance(error, db.errors):
                    raise
                error_class = StoreUnavailableError if db.is_transient_error(error) else StoreError
                raise error_class(
                    f"The store at {db.name} cannot be used: {str(error).strip().rstrip('.')}. No tool starts "
                    "without it. Repair it, or choose another with store= or SESSION_ROUTER_STORE."
                ) from error
            self._is_migrated = True
            return results

    def _scrub_log(self) -> None:
        with self._connection_lock, contextlib.suppress(*self.db.errors):
            self.db.scrub_log()

    def close(self) -> None:
        self._scrub_log()  # closing leaves the log unchanged while another connection is open
        with self._connection_lock:
            self._close_connection()

    async def aclose(self) -> None:
        """Close the connection after the submitted batches, and stop the worker."""
        if self.is_in_memory:
            self.close()
            return
        closed = anyio.Event()
        self._worker.submit_job(self.close, current_token(), closed.set)
        self._worker.stop_thread()
        await closed.wait()

    def _close_connection(self) -> None:
        self.db.close()
        self._is_migrated = False

    async def _join_batch(self, operation: Operation, durable: bool, token: EventLoopToken) -> Any:
        if self.is_in_memory:  # performs no I/O
            return self._commit_operations([operation], durable=False)[0]
        is_first = self._open_batch is None
        batch = self._open_batch or _CommitBatch(token, token.backend_class.create_event())
        self._open_batch = batch
        index = len(batch.operations)
        batch.operations.append(operation)
        batch.is_durable |= durable
        # Shielded: a caller that is cancelled during the commit would hold a claim that it never releases.
        with token.backend_class.create_cancel_scope(shield=True):
            if is_first:
                try:
                    await checkpoint()  # the other tasks that are ready join the batch
                finally:  # asyncio's native cancellation ignores a shield
                    self._submit_batch(batch)
            await batch.committed.wait()
        if isinstance(result := batch.results[index], BaseException):
            raise result
        return result

    def _submit_batch(self, batch: _CommitBatch) -> None:
        self._open_batch = None
        self._submitted_batches.append(batch)
        try:
            self._worker.submit_job(self._commit_submitted_batches, batch.token, batch.committed.set)
        except RuntimeError as error:
            self._submitted_batches.pop()
            batch.results = [StoreUnavailableError(f"The store's thread cannot start: {error}")] * len(batch.operations)
            batch.committed.set()

    def _commit_submitted_batches(self) -> None:
        """The batches that were submitted during the previous commit share a transaction."""
        batches = [self._submitted_batches.popleft() for _ in range(len(self._submitted_batches))]
        if operations := [operation for batch in batches for operation in batch.operations]:
            results = iter(self._commit_or_bisect(operations, any(batch.is_durable for batch in batches)))
            for batch in batches:
                batch.results = list(itertools.islice(results, len(batch.operations)))

    def _commit_or_bisect(self, operations: list[Operation], durable: bool) -> list[Any]:
        try:
            return self._commit_operations(operations, durable)
        except BaseException as error:
            if len(operations) == 1 or isinstance(error, StoreUnavailableError):
                return [error] * len(operations)
        # One operation's failure, such as a result that is too large for the disk, must not fail the others.
        middle = len(operations) // 2
        return self._commit_or_bisect(operations[:middle], durable) + self._commit_or_bisect(
            operations[middle:], durable
        )
