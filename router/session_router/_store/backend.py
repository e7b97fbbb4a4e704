"""The runtime's operations on a store: write-once values, and claims whose leases are renewed by a thread."""

import contextlib
import functools
import math
import secrets
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator

import anyio
from attrs import define

from .._logging import Log
from ..errors import StoreError
from . import records
from .databases import Database, SQLite
from .engine import Engine
from .extensions import Schema, Transaction, run_in_savepoint
from .records import ClaimState, RecordKey

_RENEW_INTERVAL = 2.0
_PRUNE_INTERVAL = 3600.0
_RELEASE_TIMEOUT = 2.0


@define(eq=False)
class Claim:
    key: RecordKey
    lifetime: float | None
    holder: str
    state: ClaimState = ClaimState.BUSY
    value: str | None = None
    is_pinned: bool = False
    """A worker thread is running the tool, and may continue after its task is cancelled."""
    is_released: bool = False
    may_have_side_effects: bool = False
    """The tool may have had side effects, so the next holder must get the state LOST and not FRESH."""


class StoreBackend:
    """The connection and the held claims of one `Store`."""

    def __init__(self, db: Database, lease: float) -> None:
        self._engine = Engine(db)
        self.name = db.name
        self.is_remote = db.is_remote
        self.is_in_memory = self._engine.is_in_memory
        self._lease = math.inf if self.is_in_memory else lease  # an in-memory claim cannot outlive its process
        self._held_claims: dict[str, Claim] = {}
        self._claims_lock = threading.Lock()
        self._renewal_thread: threading.Thread | None = None
        self._renewal_wakeup = threading.Event()
        self._reference_count = 0
        self._last_prune_time = -math.inf

    @property
    def is_referenced(self) -> bool:
        return bool(self._reference_count)

    def add_reference(self) -> None:
        self._reference_count += 1

    def remove_reference(self) -> int:
        """Return the number of remaining references."""
        self._reference_count -= 1
        return self._reference_count

    def retain_for_owner(self, owner: object) -> bool:
        """Keep an in-memory store's data until `owner` is garbage collected. Return whether the store is in memory."""
        if self.is_in_memory:
            self.add_reference()
            weakref.finalize(owner, self._release_owner)
        return self.is_in_memory

    async def aclose(self) -> None:
        self._renewal_wakeup.set()
        with anyio.CancelScope(shield=True):
            if (thread := self._renewal_thread) and not self._held_claims:
                # Not the default limiter, which the application can exhaust.
                await anyio.to_thread.run_sync(thread.join, _RENEW_INTERVAL, limiter=anyio.CapacityLimiter(1))
            await self._engine.aclose()

    def describe_delay(self) -> str:
        """Return why a transaction has not finished, for a caller whose timeout expires before the retries end."""
        return self._engine.last_error or f"The store at {self.name} did not respond in time."

    def freeze_clock(self, timestamp: float | None) -> None:
        """Set a SQLite store's clock to `timestamp`, in Unix seconds. None restores the real clock."""
        db = self._engine.db
        assert isinstance(db, SQLite)
        db.now_sql = SQLite.now_sql if timestamp is None else f"({timestamp!r})"

    def has_database(self) -> bool:
        """Whether the database exists. The check creates no file."""
        return self._engine.db.exists()

    async def run_transaction[T](self, schema: Schema, work: Callable[[Transaction], T], *, durable: bool) -> T:
        result = await self._engine.run_operation(lambda db: run_in_savepoint(db, schema, work), durable=durable)
        if isinstance(result, BaseException):
            raise result
        return result

    async def prune_records(self) -> None:
        """Delete expired records, at most about once an hour. Always raises StoreError if the store is unusable."""
        await self._engine.run_operation(self._prune_if_due)

    async def read_value(self, key: RecordKey) -> str | None:
        return await self._engine.run_operation(lambda db: records.read_value(db, key))

    async def save_value(self, key: RecordKey, value: str, *, if_lost: str | None = None) -> tuple[str, bool]:
        """Save `value` unless the record has one. Return the effective value, and whether this call saved it.

        `if_lost` is saved instead if a previous holder started the tool and stopped without a result.
        """
        if key.kind in ("decision", "escalation", "progress"):
            return await self._engine.run_in_bulk(records.save_each_value, (key, value, None))
        claim = await self.acquire_claim(key)  # waits for a holder that is running the tool
        try:
            return await self.resolve_claim(claim, if_lost if if_lost and claim.state is ClaimState.LOST else value)
        finally:
            await self.release_claims([claim])

    async def save_values(self, values: dict[RecordKey, str], *, fallback: str) -> tuple[str, bool]:
        """Save all of `values` durably, or only `fallback` in the first record. See `records.save_values`."""
        return await self._engine.run_operation(lambda db: records.save_values(db, values, fallback), durable=True)

    async def acquire_claim(
        self,
        key: RecordKey,
        lifetime: float | None = None,
        on_busy: Callable[[], None] = lambda: None,
        *,
        accepts_deferred: bool = False,
    ) -> Claim:
        """Poll until the record has a value or the claim is acquired. `on_busy` is called before each delay.

        With `accepts_deferred`, also return a pending deferral's record, in the state DEFERRED.
        """
        claim = Claim(key, lifetime, secrets.token_hex(16))
        row = (key, claim.holder, self._lease, lifetime)
        attempt = functools.partial(self._engine.run_in_bulk, records.acquire_each_claim, row, durable=True)
        return await self._poll_claim(claim, attempt, on_busy, accepts_deferred=accepts_deferred)

    @contextlib.asynccontextmanager
    async def hold_lock[T](
        self,
        key: RecordKey,
        work: Callable[[Database, str], T | BaseException],
        on_busy: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[T]:
        """Hold a claim, and yield the result of `work(db, holder)`, which runs in the transaction that acquires it.

        An exception that `work` returns is raised. The claim is not durable, so a power failure may release it.
        """
        claim = Claim(key, None, secrets.token_hex(16))
        result: T | BaseException = StoreError("The lock was not acquired.")

        def acquire_and_run(db: Database) -> tuple[ClaimState, str | None]:
            nonlocal result
            state, value = records.acquire_claim(db, key, claim.holder, self._lease, None)
            if state is not ClaimState.BUSY:
                result = work(db, claim.holder)
            return state, value

        await self._poll_claim(claim, functools.partial(self._engine.run_operation, acquire_and_run), on_busy)
        claim.may_have_side_effects = False  # the next holder may reuse a dead holder's lock
        try:
            if isinstance(result, BaseException):
                raise result
            yield result
        finally:
            await self.release_claims([claim])

    async def _poll_claim(
        self,
        claim: Claim,
        attempt: Callable[[], Awaitable[tuple[ClaimState, str | None]]],
        on_busy: Callable[[], None],
        *,
        accepts_deferred: bool = False,
    ) -> Claim:
        poll_interval = 0.05
        while True:
            claim.state, claim.value = await attempt()
            if claim.state is ClaimState.DEFERRED:
                if accepts_deferred or claim.value is not None:
                    return claim
            elif claim.state is not ClaimState.BUSY:
                break
            on_busy()
            await anyio.sleep(poll_interval)
            poll_interval = min(2 * poll_interval, 1.0)
        if claim.value is None:
            claim.may_have_side_effects = claim.state is ClaimState.LOST
            self._start_renewal(claim)
        return claim

    async def resolve_claim(self, claim: Claim, value: str) -> tuple[str, bool]:
        """Like `save_value`, for the holder of `claim`."""
        claim.value, is_new = await self._engine.run_in_bulk(
            records.save_each_value, (claim.key, value, claim.lifetime)
        )
        return claim.value, is_new

    async def release_claims(self, claims: Collection[Claim]) -> None:
        """Release `claims`. A pinned claim is released when its worker thread finishes."""
        with self._claims_lock:
            for claim in claims:
                claim.is_released = True
            unresolved_claims = self._stop_renewal(claims)
        if unresolved_claims:  # if the write fails, the leases expire
            with anyio.move_on_after(_RELEASE_TIMEOUT, shield=True), contextlib.suppress(StoreError):
                await self._engine.run_operation(lambda db: _write_releases(db, unresolved_claims))

    @contextlib.contextmanager
    def pin_claims(self, claims: Collection[Claim]) -> Iterator[None]:
        """Keep renewing `claims` while this worker thread runs their tool, even after the attach has ended."""
        with self._claims_lock:
            if any(claim.is_released for claim in claims):
                raise StoreError("The claim was released before the tool's thread started.")
            for claim in claims:
                claim.is_pinned = True
        try:
            yield
        finally:
            with self._claims_lock:
                for claim in claims:
                    claim.is_pinned = False
                unresolved_claims = self._stop_renewal(claims)
            if unresolved_claims:
                with contextlib.suppress(StoreError):
                    self._engine.commit_blocking(lambda db: _write_releases(db, unresolved_claims))
                self._close_if_unreferenced()

    async def has_live_lease(self, key: RecordKey) -> bool:
        return await self._engine.run_operation(lambda db: records.has_live_lease(db, key))

    async def find_deferred_key(self, scope: str, name: str) -> RecordKey | None:
        return await self._engine.run_operation(lambda db: records.find_deferred_key(db, scope, name))

    async def list_deferred_names(self, scope: str) -> list[str]:
        """Return the ids of the deferred calls that have no result."""
        return await self._engine.run_operation(lambda db: records.list_deferred_names(db, scope))

    async def has_record(self, scope: str, name: str) -> bool:
        """Whether a record of any kind has this `name`."""
        return await self._engine.run_operation(lambda db: records.has_record(db, scope, name))

    async def list_open_names(self, scope: str) -> list[str]:
        return await self._engine.run_operation(lambda db: records.list_open_names(db, scope))

    async def close_records(
        self,
        scope: str,
        names: Collection[str],
        close_deferrals: Callable[[Transaction, str, list[str]], None] | None = None,
    ) -> None:
        """Close the records with these `names`, and erase their results. `close_deferrals` gets the deferred ones."""

        def close_and_prune(db: Database) -> None:
            deferred_names = records.close_records(db, scope, names)
            if deferred_names and close_deferrals:
                close_deferrals(Transaction(db), scope, deferred_names)
            self._prune_if_due(db)

        await self._engine.run_operation(close_and_prune)

    def _prune_if_due(self, db: Database) -> None:
        if time.monotonic() >= self._last_prune_time + _PRUNE_INTERVAL and records.prune_records(db):
            self._last_prune_time = time.monotonic()

    def _start_renewal(self, claim: Claim) -> None:
        with self._claims_lock:
            self._held_claims[claim.holder] = claim
            if self._renewal_thread is None and not self.is_in_memory:
                self._renewal_thread = threading.Thread(
                    target=self._renew_leases, name="session-router leases", daemon=True
                )
                self._renewal_thread.start()

    def _stop_renewal(self, claims: Collection[Claim]) -> list[Claim]:
        """Stop renewing the `claims` that are released and not pinned. Return those whose release must be written."""
        unused_claims = [
            claim for claim in claims if claim.is_released and not claim.is_pinned and claim.holder in self._held_claims
        ]
        for claim in unused_claims:
            del self._held_claims[claim.holder]
        # The lease of a record that has a value blocks no other holder, so letting it expire saves a commit.
        return [claim for claim in unused_claims if claim.value is None or self.is_in_memory]

    def _renew_leases(self) -> None:
        """Runs in a thread and not a task, so that a tool that blocks the event loop keeps its claim."""
        while True:
            self._renewal_wakeup.wait(_RENEW_INTERVAL)
            self._renewal_wakeup.clear()
            with self._claims_lock:
                claims = sorted(self._held_claims.values(), key=lambda claim: claim.key)
                if not claims:
                    self._renewal_thread = None
                    break
            try:
                self._engine.commit_blocking(functools.partial(self._write_renewals, claims=claims))
            except StoreError as error:
                Log().warning("could not renew the claims on running tools", reason=str(error))
        self._close_if_unreferenced()

    def _write_renewals(self, db: Database, claims: list[Claim]) -> None:
        for claim in claims:
            records.renew_lease(db, claim.key, claim.holder, self._lease)

    def _release_owner(self) -> None:
        self.remove_reference()
        self._close_if_unreferenced()

    def _close_if_unreferenced(self) -> None:
        if not self._reference_count:
            self._engine.close()


def _write_releases(db: Database, claims: list[Claim]) -> None:
    for claim in claims:
        records.release_claim(db, claim.key, claim.holder, should_delete=not claim.may_have_side_effects)
