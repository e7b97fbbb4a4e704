"""Keeps event keys in a private temporary file, so that de-duplication is exact and its memory is bounded."""

import weakref
from collections.abc import Mapping
from typing import Any
lazy import sqlite3

import msgspec

from ...errors import LimitError

_FLAG_BITS = 6
_INSERT = f"REPLACE INTO keys SELECT value >> {_FLAG_BITS}, value & {2**_FLAG_BITS - 1} FROM json_each(?)"
# SQLite creates the file only when the cache overflows. A failure at that time would lose the earlier keys.
_CREATE_FILE = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = 1;
    CREATE TABLE padding AS SELECT zeroblob(65536);
    DROP TABLE padding;
    PRAGMA cache_size = -2000;
"""


class KeyFile:
    """Implements `KeyArchive` with a temporary SQLite database, which is created by the first write.

    A key is stored as 58 bits of its `hash`. That differs between processes, but no other process reads the file.
    """

    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None

    def read_flags(self, key: str) -> int:
        if self._connection is None:
            return 0
        row = self._execute_statement("SELECT flags FROM keys WHERE digest = ?", hash(key) >> _FLAG_BITS)
        return row[0] if row else 0

    def write_flags(self, flags_by_key: Mapping[str, int]) -> None:
        if self._connection is None:
            self._connection = _open_database()
            weakref.finalize(self, self._connection.close)
            self._execute_statement("CREATE TABLE keys (digest INTEGER PRIMARY KEY, flags INTEGER)")
        # One statement with sorted rows writes each page once.
        rows = sorted([hash(key) >> _FLAG_BITS << _FLAG_BITS | flags for key, flags in flags_by_key.items()])
        self._execute_statement(_INSERT, msgspec.json.encode(rows).decode())

    def _execute_statement(self, statement: str, *parameters: object) -> Any:
        assert self._connection is not None
        try:
            return self._connection.execute(statement, parameters).fetchone()
        except sqlite3.DatabaseError as error:
            raise LimitError(
                f"The keys of old events cannot be kept on disk ({error}). "
                "Free disk space, or set TMPDIR to another directory."
            ) from error


def _open_database() -> sqlite3.Connection:
    """Open a database in a temporary file, or in memory if none can be written, as in a read-only container."""
    # SQLite unlinks the file of a database without a name, and caches 2 MB of it.
    connection = sqlite3.connect("", autocommit=True, check_same_thread=False)
    try:
        connection.executescript(_CREATE_FILE)
    except sqlite3.DatabaseError:
        connection.close()
        return sqlite3.connect(":memory:", autocommit=True, check_same_thread=False)
    return connection
