"""Saves the deferrals of one attachment or turn, and waits for their results."""

import json
import secrets
from collections.abc import Callable, Collection
from functools import partial
from itertools import batched

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from attrs import define, field

from .._core.calls import Call
from .._handler_api.content import JsonObject
from .._handler_api.deferrals import Defer, DeferralStatus, OnMessage
from .._handler_api.suspension import Suspension
from .._store.backend import Claim
from .._store.extensions import Transaction
from .._store.records import OPEN_RECORD_LIFETIME, RecordKey
from ..errors import StoreError
from . import answers, deferral_table
from .answers import SavedAnswer
from .call_closures import CallClosures
from .call_job import CallJob
from .call_records import CallRecordStore
from .deferral_table import SCHEMA, DeferralRow
from .runtime import Runtime

_MIN_POLL_INTERVAL = 0.05
_MAX_POLL_INTERVAL = 1.0
_POLL_INTERVAL_GROWTH = 1.1
_MAX_IDS_PER_QUERY = 1000
_DEFAULT_SOURCES = {"answered": "answer_call", "expired": "deadline", "cancelled": "router"}


@define(eq=False)
class Deferral:
    """The last state that was read of one call's deferral."""

    job: CallJob
    row: DeferralRow
    deadline: float
    """On the event loop's clock."""
    result: SavedAnswer | None = None
    has_ended: anyio.Event = field(factory=anyio.Event)


class DeferralWaiter:
    def __init__(self, runtime: Runtime, records: CallRecordStore, closures: CallClosures) -> None:
        self._closures = closures
        self._runtime = runtime
        self._records = records
        self._is_polling = False
        self._poll_interval = _MIN_POLL_INTERVAL
        self.pending: dict[str, Deferral] = {}
        """The deferrals that jobs are waiting for, by call id."""

    def list_pending(self, on_message: OnMessage) -> list[Deferral]:
        """Return the pending deferrals with this `on_message`, in the order of their calls."""
        deferrals = [deferral for deferral in self.pending.values() if deferral.row.on_message == on_message]
        return sorted(deferrals, key=lambda deferral: deferral.job.sort_key)

    async def save_deferral(self, job: CallJob, call: Call, defer: Defer, claims: list[Claim]) -> None:
        """`claims` are those of the call and then, if it has one, of its business key."""
        row = self._build_row(job, call, claims)
        await self._transact(partial(deferral_table.defer_call, row=row, defer=defer, claims=claims))

    async def save_duplicate(self, job: CallJob, call: Call, claims: list[Claim]) -> bool:
        """Defer the call until the deferral that holds its business key ends. Return False if it has ended."""
        row = self._build_row(job, call, claims)
        return await self._transact(partial(deferral_table.defer_duplicate, row=row, claim=claims[0]))

    async def read_key_workspace(self, business_key: RecordKey) -> str | None:
        holder = await self._transact(partial(deferral_table.find_key_holder, business_key=business_key))
        return holder.workspace if holder else None

    async def wait_for_result(self, job: CallJob, key: RecordKey) -> SavedAnswer:
        """Wait until the deferral of the record `key` ends. The job is suspended, so a service may park the session."""
        job.deferred_key = key
        job.is_committed = False
        job.wait_reason = "an answer to the deferred call"
        job.leave_tool_queue()
        self._closures.record_deferral(job)
        row, result, remaining_seconds = await self._transact(partial(_read_state, key=key))
        job.deferral_status = row.status
        deferral = Deferral(job, row, anyio.current_time() + remaining_seconds)
        self._apply_state(deferral, row, result)
        if deferral.result is None:
            await checkpoint_if_cancelled()
            job.suspension = Suspension(deferral.deadline, self._runtime.on_progress)
            self.pending[job.call.id] = deferral
            self._poll_interval = _MIN_POLL_INTERVAL
            if not self._is_polling:
                self._is_polling = True
                self._runtime.spawn_task(self._poll_results)
            with job.suspension.suspend_handler(deferral.row.wake_key, None):
                try:
                    await deferral.has_ended.wait()
                finally:
                    self.discard_job(job)
        self._runtime.on_progress()
        assert deferral.result
        return deferral.result

    def discard_job(self, job: CallJob) -> None:
        if (deferral := self.pending.get(job.call.id)) and deferral.job is job:
            del self.pending[job.call.id]

    async def end_deferral(
        self,
        deferral: Deferral,
        status: DeferralStatus,
        event: JsonObject,
        by: str,
        consume_message: Callable[[Transaction], bool] = lambda tx: True,
    ) -> bool:
        """Return whether `event` became the result: the deferral must be pending, and `consume_message` true."""
        key = deferral.row.record_key
        answer_id = secrets.token_hex(16)

        def end_if_pending(tx: Transaction) -> tuple[DeferralRow, SavedAnswer | None, float]:
            row, _ = deferral_table.refresh_row(tx, key)
            if row and row.status == "pending" and consume_message(tx):
                deferral_table.end_deferral(tx, row, status, event, by, answer_id)
            return _read_state(tx, key)

        row, result, _ = await self._transact(end_if_pending)
        self._apply_state(deferral, row, result)
        self._runtime.on_progress()
        return row.answer_id == answer_id

    async def _transact[T](self, work: Callable[[Transaction], T]) -> T:
        return await self._records.store.transact(SCHEMA, work, durable=True)

    def _build_row(self, job: CallJob, call: Call, claims: list[Claim]) -> DeferralRow:
        key = claims[0].key
        row = DeferralRow(
            key.scope,
            key.name,
            key.fingerprint,
            self._runtime.create_context(job.thread).origin,
            created_at=0,
            deadline=0,
            tool=call.name,
            thread_id=job.thread.id,
            input=json.dumps(call.input),
            message_index=job.message_index,
        )
        for claim in claims[1:]:
            row = row._replace(
                key_scope=claim.key.scope,
                key_name=claim.key.name,
                key_lifetime=claim.lifetime or OPEN_RECORD_LIFETIME,
                workspace=self._records.get_workspace_id(),
            )
        return row

    def _apply_state(self, deferral: Deferral, row: DeferralRow, result: SavedAnswer | None) -> None:
        if result is None or (deferral.result and not result.is_new):
            return
        deferral.row = row
        deferral.result = result
        deferral.job.deferral_status = row.status
        deferral.job.decided_by = row.answered_by or _DEFAULT_SOURCES[row.status]
        self.discard_job(deferral.job)
        deferral.job.suspension = None
        deferral.job.is_committed = result.is_new
        deferral.has_ended.set()

    async def _poll_results(self) -> None:
        """Any process can answer, so poll the store: with one query for all calls, less often as they age."""
        while self.pending:
            next_deadline = min(deferral.deadline for deferral in self.pending.values())
            await anyio.sleep_until(min(anyio.current_time() + self._poll_interval, next_deadline))
            self._poll_interval = min(self._poll_interval * _POLL_INTERVAL_GROWTH, _MAX_POLL_INTERVAL)
            try:
                await self.refresh_pending()
            except StoreError as error:
                self._runtime.log.warning("could not read the deferred calls", reason=str(error))
                await anyio.sleep(_MAX_POLL_INTERVAL)
        self._is_polling = False

    async def refresh_pending(self) -> None:
        """Apply the answers that are in the store, and the deadlines that have passed."""
        if deferrals := list(self.pending.values()):
            read = partial(_read_ended, deferrals=deferrals, now=anyio.current_time())
            for deferral, (row, result, _) in await self._records.store.transact(SCHEMA, read):
                self._apply_state(deferral, row, result)


def _read_ended(
    tx: Transaction, deferrals: Collection[Deferral], now: float
) -> list[tuple[Deferral, tuple[DeferralRow, SavedAnswer | None, float]]]:
    scope = next(iter(deferrals)).row.scope
    pending_ids: set[str] = set()
    # By id, so that the query does not scan the session's finished deferrals.
    for call_ids in batched((deferral.row.call_id for deferral in deferrals), _MAX_IDS_PER_QUERY, strict=False):
        query = (
            f"SELECT call_id FROM {deferral_table.DEFERRALS} "
            f"WHERE scope = ? AND status = 'pending' AND call_id IN ({', '.join('?' * len(call_ids))})"
        )
        pending_ids.update(call_id for (call_id,) in tx.execute(query, [scope, *call_ids]).fetchall())
    return [
        (deferral, _read_state(tx, deferral.row.record_key, is_due=deferral.deadline <= now))
        for deferral in deferrals
        if deferral.row.call_id not in pending_ids or deferral.deadline <= now
    ]


def _read_state(
    tx: Transaction, key: RecordKey, *, is_due: bool = False
) -> tuple[DeferralRow, SavedAnswer | None, float]:
    """Return the deferral of the record `key`, its result if it has ended, and the seconds until its deadline."""
    row, value = deferral_table.refresh_row(tx, key, is_due=is_due)
    # The row is missing if it is past its retention, or if another process took the call over before it was saved.
    row = row or DeferralRow(key.scope, key.name, key.fingerprint, "", 0, 0, status="expired")
    if row.status == "pending":
        return row, None, row.deadline - tx.now()
    if value is None:
        value = answers.encode_answer(answers.build_error_result(row.build_call(), answers.UNKNOWN_OUTCOME_TEXT))
        return row, SavedAnswer(value, is_new=False), 0
    return row, SavedAnswer(value, deferral_table.take_result(tx, row)), 0
