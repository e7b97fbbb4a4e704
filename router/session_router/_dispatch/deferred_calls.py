"""`DeferredCalls`, with which any process that has the store lists and answers deferred calls."""

import os
import secrets
from functools import partial

from .._core.calls import Call
from .._handler_api.content import JsonObject
from .._handler_api.deferrals import DeferredCall
from .._store.extensions import Transaction, include_schema
from .._store.store import Store
from ..errors import CallAnsweredError, CallCancelledError, CallExpiredError, UnknownCallError
from . import answers, deferral_table
from .deferral_table import SCHEMA, DeferralRow

MAX_PAGE_SIZE = 10_000
_MAX_ID_LENGTH = 1000


class DeferredCalls:
    """The deferred calls of all sessions and conversations in a store. It needs no router, client or service.

    Args:
        store: A path, URL or `Store`, as for `Router.attach`.

    Raises:
        StoreError: `store` is not a valid location. Every method also raises it if the store fails.
    """

    def __init__(self, store: str | os.PathLike[str] | Store | None = None) -> None:
        self._location = store

    async def answer_call(self, origin: str, call_id: str, result: object, *, by: str = "") -> None:
        """Save the result of a deferred call. The first answer wins, even one that precedes the tool's return.

        An attach or a service sends it. A conversation uses it in its next turn.

        Args:
            origin: The id of the session or conversation: the tool's `ctx.origin`.
            call_id: The id of the call.
            result: Any value that a tool can return, or a `ToolError`.
            by: Who answered, for `on_answer` observers and auditors.

        Raises:
            UnknownCallError: The store has no such deferred or running call.
            CallAnsweredError: The call already has an answer.
            CallExpiredError: The call's deadline has passed.
            CallCancelledError: The call was closed without an answer, for example by an interrupt.
            TypeError: `result` has no JSON form, or is a decision, a `Defer` or an exception other than `ToolError`.
            ValueError: `origin`, `call_id` or `by` is malformed.
            LimitError: `result` exceeds 32 MiB.
        """
        # Built outside the transaction, which may be repeated: `result` can be an iterator.
        await save_answer_once(self._get_store(), origin, _build_answer(origin, call_id, result, by), by)

    async def get_call(self, origin: str, call_id: str) -> DeferredCall | None:
        """Return a deferred call in any status, or None. It is kept until 30 days after its deadline.

        Args:
            origin: The id of the session or conversation.
            call_id: The id of the call.

        Raises:
            ValueError: `origin` or `call_id` is malformed.
        """
        return await self._get_store().transact(SCHEMA, lambda tx: self.get_in_transaction(tx, origin, call_id))

    async def list_calls(
        self, origin: str | None = None, *, tool: str | None = None, after: str | None = None, limit: int = 100
    ) -> list[DeferredCall]:
        """Return the calls that wait for an answer, oldest first.

        Args:
            origin: Only the calls of this session or conversation.
            tool: Only the calls of the tool with this name.
            after: The `cursor` of the last call of the previous page.
            limit: The maximum number of calls, from 1 to 10,000.

        Raises:
            ValueError: An argument is malformed or out of range.
        """
        return await self._get_store().transact(
            SCHEMA, partial(list_pending_calls, origin=origin, tool=tool, after=after, limit=limit)
        )

    @staticmethod
    def answer_in_transaction(
        tx: Transaction, origin: str, call_id: str, result: object, *, by: str = "", answer_id: str = ""
    ) -> None:
        """Like `answer_call`, with the same errors, but atomic with the other statements of a transaction.

        Args:
            tx: The transaction of `Store.transact`.
            origin: The id of the session or conversation.
            call_id: The id of the call.
            result: Any value that a tool can return, or a `ToolError`.
            by: Who answered.
            answer_id: If not empty, a repeat with the same id has no effect and raises no `CallAnsweredError`.
        """
        _save_answer(tx, origin, _build_answer(origin, call_id, result, by), by, answer_id)

    @staticmethod
    def get_in_transaction(tx: Transaction, origin: str, call_id: str) -> DeferredCall | None:
        """Like `get_call`, within a transaction.

        Args:
            tx: The transaction of `Store.transact`.
            origin: The id of the session or conversation.
            call_id: The id of the call.
        """
        _validate_texts(origin=origin, call_id=call_id)
        row = _find_row(tx, origin, call_id)
        if row and row.status == "pending" and row.deadline <= tx.now():
            row = deferral_table.refresh_row(tx, row.record_key)[0]
        return row.build_snapshot() if row else None

    def _get_store(self) -> Store:
        return self._location if isinstance(self._location, Store) else Store.get_shared_store(self._location)


async def save_answer_once(store: Store, origin: str, event: JsonObject, by: str) -> None:
    save = partial(_save_answer, origin=origin, event=event, by=by, answer_id=secrets.token_hex(16))
    await store.transact(SCHEMA, save, durable=True)


def list_pending_calls(
    tx: Transaction,
    origin: str | None,
    tool: str | None,
    after: str | None,
    limit: int,
    extra_conditions: dict[str, tuple[object, ...]] | None = None,
) -> list[DeferredCall]:
    """`extra_conditions` maps SQL conditions to their values."""
    if type(limit) is not int or not 0 < limit <= MAX_PAGE_SIZE:
        raise ValueError(f"limit must be an integer from 1 to {MAX_PAGE_SIZE:,}, got {limit!r}.")
    include_schema(tx, SCHEMA)
    conditions = {"status = 'pending' AND deadline > ?": (tx.now(),)} | (extra_conditions or {})
    for column, value in ("origin", origin), ("tool", tool):
        if value is not None:
            _validate_texts(**{column: value})
            conditions[f"{column} = ?"] = (value,)
    if after is not None:
        conditions["(created_at, call_id) > (?, ?)"] = _parse_cursor(after)
    query = f"{' AND '.join(conditions)} ORDER BY created_at, call_id LIMIT {limit}"
    rows = deferral_table.select_rows(tx, query, *(value for values in conditions.values() for value in values))
    return [row.build_snapshot() for row in rows]


def _parse_cursor(cursor: str) -> tuple[float, str]:
    try:
        created_at, call_id = cursor.split(" ", 1)
        return float(created_at), call_id
    except AttributeError, ValueError:
        raise ValueError("after must be the `cursor` of a DeferredCall.") from None


def _validate_texts(**texts: object) -> None:
    for name, text in texts.items():
        if not (isinstance(text, str) and text.isprintable() and len(text) <= _MAX_ID_LENGTH):
            raise ValueError(f"{name} must be a printable string of at most {_MAX_ID_LENGTH:,} characters.")


def _build_answer(origin: str, call_id: str, result: object, by: str) -> JsonObject:
    _validate_texts(origin=origin, call_id=call_id, by=by)
    return answers.build_deferred_result(Call(id=call_id, name="", input={}), result)


def _find_row(tx: Transaction, origin: str, call_id: str) -> DeferralRow | None:
    """A conversation can reuse a call id, so return the latest row."""
    include_schema(tx, SCHEMA)
    rows = deferral_table.select_rows(tx, "origin = ? AND call_id = ? ORDER BY created_at DESC", origin, call_id)
    return rows[0] if rows else None


def _save_answer(tx: Transaction, origin: str, event: JsonObject, by: str, answer_id: str) -> None:
    call_id = event["custom_tool_use_id"]
    row = _find_row(tx, origin, call_id)
    if not (row and row.status == "pending") and (key := deferral_table.find_started_call(tx, origin, call_id)):
        row, value = deferral_table.lock_row(tx, key)
        if value is None and not (row and row.status == "pending"):  # the tool has not returned yet
            row = DeferralRow(key.scope, call_id, key.fingerprint, origin, tx.now(), tx.now())
            deferral_table.insert_row(tx, row)
            deferral_table.end_deferral(tx, row, "answered", event, by, answer_id)
            return
    row = row or _find_row(tx, origin, call_id)  # another answer may have been committed since the first query
    row = row and deferral_table.refresh_row(tx, row.record_key)[0]
    if row is None:
        raise UnknownCallError(
            f"The store has no deferred call {call_id} of {origin}. Check both ids, that the tool returned Defer, "
            "and that this process uses the same store."
        )
    if row.status == "pending":
        deferral_table.end_deferral(tx, row, "answered", event, by, answer_id)
    elif not (answer_id and answer_id == row.answer_id):
        raise _build_late_answer_error(row)


def _build_late_answer_error(row: DeferralRow) -> Exception:
    if row.status == "answered":
        return CallAnsweredError(f"The call {row.call_id} already has an answer, which takes precedence.")
    if row.status == "expired":
        return CallExpiredError(f"The deadline of the call {row.call_id} has passed, so its result is an error.")
    return CallCancelledError(f"The call {row.call_id} was cancelled, by an interrupt or the end of its session.")
