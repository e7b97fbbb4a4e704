"""Applies the `on_message` of a conversation's deferred calls to a new message."""

import secrets
from functools import partial
from typing import Literal

import anyio

from .._core.threads import Thread
from .._dispatch import answers, deferral_table
from .._dispatch.deferral_table import SCHEMA, DeferralRow
from .._handler_api.content import JsonObject, build_blocks
from .._store.extensions import Transaction
from .._store.store import Store
from .turn_runtime import get_record_scope

type MessageAction = Literal["send", "answered", "wait"]

_POLL_INTERVAL = 0.5
_SIMULTANEOUS_SECONDS = 0.5
"""A tool shows its question before its deferral is saved, so a message can answer one that is this much newer."""


async def apply_message(
    store: Store, thread: Thread, content: str | list[JsonObject], send_time: float
) -> MessageAction:
    """Answer a deferred call with `content`, or cancel the deferred calls, if their `on_message` requires it."""
    conversation_id = thread.id
    call_indexes = {call_id: index for index, call_id in enumerate(thread.calls)}
    blocks = build_blocks([content]) if isinstance(content, str) else content
    age = anyio.current_time() - send_time - _SIMULTANEOUS_SECONDS
    answer_id = secrets.token_hex(16)

    def apply(tx: Transaction) -> MessageAction:
        if deferral_table.select_rows(tx, "origin = ? AND answer_id = ?", conversation_id, answer_id):
            return "answered"  # this transaction is a repeat
        rows = [row for row in _lock_pending_rows(tx, conversation_id) if row.call_id in call_indexes]
        for row in sorted(rows, key=lambda row: call_indexes[row.call_id]):
            if row.on_message == "answer" and row.created_at <= tx.now() - age:
                event = answers.build_result_event(row.build_call(), blocks)
                deferral_table.end_deferral(tx, row, "answered", event, "message", answer_id)
                return "answered"
        if any(row.on_message == "interrupt" for row in rows):
            _cancel_rows(tx, conversation_id, "message")
            return "send"
        return "wait" if rows else "send"

    return await store.transact(SCHEMA, apply, durable=True)


async def cancel_deferrals(store: Store, conversation_id: str) -> None:
    await store.transact(SCHEMA, partial(_cancel_rows, conversation_id=conversation_id, by=""), durable=True)


async def wait_for_deferrals(store: Store, conversation_id: str) -> None:
    """Wait until the conversation has no pending deferral, or one that a message interrupts."""

    def is_blocked(tx: Transaction) -> bool:
        rows = _lock_pending_rows(tx, conversation_id)
        return bool(rows) and not any(row.on_message == "interrupt" for row in rows)

    async with store:
        while await store.transact(SCHEMA, is_blocked):
            await anyio.sleep(_POLL_INTERVAL)


def _lock_pending_rows(tx: Transaction, conversation_id: str) -> list[DeferralRow]:
    condition = "scope = ? AND status = 'pending' ORDER BY call_id"
    listed_rows = deferral_table.select_rows(tx, condition, get_record_scope(conversation_id))
    rows = (deferral_table.refresh_row(tx, row.record_key)[0] for row in listed_rows)
    return [row for row in rows if row and row.status == "pending"]


def _cancel_rows(tx: Transaction, conversation_id: str, by: str) -> None:
    for row in _lock_pending_rows(tx, conversation_id):
        deferral_table.cancel_row(tx, row, by)
