"""Reopening a long stored conversation reads its rows only if another router has changed them."""

from functools import partial

import pytest

from session_router import Router, Transaction
from session_router._conversation import message_cache

from .endpoint import REQUEST_FIELDS
from .support import get_message_texts

pytestmark = pytest.mark.anyio

HISTORY = [{"role": role, "content": "text"} for role in ["user", "assistant"] * 100]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Real time, because a database runs in a thread."""
    return request.param


@pytest.fixture
def open_conversation(client, tmp_path):
    return partial(Router.conversation, client=client, id="1", store=tmp_path / "store.db", **REQUEST_FIELDS)


@pytest.fixture
def history_reads(monkeypatch):
    statements = []
    execute = Transaction.execute

    def record_statement(self, sql, values=()):
        if sql.startswith("SELECT body"):
            statements.append(sql)
        return execute(self, sql, values)

    monkeypatch.setattr(Transaction, "execute", record_statement)
    return statements


async def test_reopening_reads_no_message_rows(router, open_conversation, history_reads):
    await open_conversation(router, messages=HISTORY).send("a")
    reopened = open_conversation(router)
    await reopened.send("b")
    assert not history_reads
    uncached = open_conversation(Router())
    await uncached.load()
    assert len(history_reads) == 1
    assert reopened.messages == uncached.messages
    assert get_message_texts(reopened)[199:] == ["text", "a", "OK", "b", "OK"]


async def test_edit_and_delete_by_another_router_invalidate_the_cache(router, open_conversation):
    await open_conversation(router, messages=HISTORY).send("a")
    await open_conversation(Router()).edit(lambda messages: [{"role": "user", "content": "edited"}, *messages[1:]])
    reopened = open_conversation(router)
    await reopened.send("b")
    assert get_message_texts(reopened)[0] == "edited"
    await open_conversation(Router()).delete()
    reopened = open_conversation(router)
    await reopened.send("c")
    assert get_message_texts(reopened) == ["c", "OK"]


async def test_oldest_history_is_evicted(router, open_conversation, history_reads, monkeypatch):
    monkeypatch.setattr(message_cache, "_MAX_BYTES", 10_000)
    for conversation_id in "1", "2":
        await open_conversation(router, id=conversation_id, messages=HISTORY).send("a")
    for conversation_id, expected_read_count in ("2", 0), ("1", 1):
        await open_conversation(router, id=conversation_id).load()
        assert len(history_reads) == expected_read_count
