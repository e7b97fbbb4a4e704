"""Tables that extensions keep in the store."""

import time

import pytest

from session_router import Schema, Store, StoreError

from .support import is_text_on_disk, on_disk, on_sqlite, run_concurrently

pytestmark = pytest.mark.anyio

CREATE_STEP = ["CREATE TABLE notes (id TEXT PRIMARY KEY)"]
NOTES = Schema("notes", [CREATE_STEP])
NOTES_V2 = Schema("notes", [CREATE_STEP, ["ALTER TABLE notes ADD COLUMN stars INTEGER DEFAULT 3"]])


def insert_note(note):
    return lambda tx: tx.execute("INSERT INTO notes (id) VALUES (?)", [note]).rowcount


def select_notes(tx):
    return tx.execute("SELECT * FROM notes ORDER BY id").fetchall()


async def test_tables_are_created_and_then_upgraded(location):
    async with Store(location) as store:
        assert await store.transact(NOTES, insert_note("a")) == 1
        assert await store.transact(NOTES_V2, select_notes) == [("a", 3)]
        assert await store.transact(NOTES_V2, lambda tx: tx.now()) == pytest.approx(time.time(), abs=3600)


async def test_failure_rolls_back_only_its_own_work(location):
    def insert_and_raise(tx):
        insert_note("undone")(tx)
        raise KeyError

    async def assert_raises(work, error):
        with pytest.raises(error) as raised:
            await store.transact(NOTES, work)
        assert "private" not in str(raised.value)

    async with Store(location) as store:
        await assert_raises(insert_and_raise, KeyError)  # also rolls back the table's creation
        await store.transact(NOTES, insert_note("private"))
        await run_concurrently(
            assert_raises(insert_and_raise, KeyError),
            store.transact(NOTES, insert_note("b")),
            assert_raises(insert_note("private"), StoreError),
        )
        assert await store.transact(NOTES, select_notes) == [("b",), ("private",)]


@on_disk
async def test_newer_schema_raises_without_affecting_other_extensions(location):
    await Store(location).transact(NOTES_V2, insert_note("a"))
    with pytest.raises(StoreError, match=r"version 2 of the tables of notes.*Upgrade"):
        await Store(location).transact(NOTES, select_notes)
    assert await Store(location).transact(Schema("other", []), select_notes) == [("a", 3)]


@on_disk
async def test_concurrent_first_transactions_create_the_tables_once(location):
    await run_concurrently(*(Store(location).transact(NOTES, insert_note(str(number))) for number in range(4)))
    assert len(await Store(location).transact(NOTES, select_notes)) == 4


@on_sqlite
async def test_scrub_removes_erased_data_from_the_files(location):
    def erase_notes(tx):
        tx.execute("DELETE FROM notes")
        tx.scrub()

    async with Store(location) as store:
        await store.transact(NOTES, insert_note("private"))
        assert is_text_on_disk(location, "private")
        await store.transact(NOTES, erase_notes)
        assert not is_text_on_disk(location, "private")


def test_stores_are_compared_by_location(tmp_path):
    memory_store = Store(":memory:")
    assert memory_store.is_same(memory_store) and not memory_store.is_same(Store(":memory:"))
    assert Store(tmp_path / "a").is_same(Store(f"sqlite:///{tmp_path}/a"))
    assert not Store(tmp_path / "a").is_same(Store(tmp_path / "b"))


def test_string_step_raises_type_error():
    with pytest.raises(TypeError, match="list of statements"):
        Schema("notes", CREATE_STEP)
