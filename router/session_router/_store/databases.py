"""The differences between SQLite and PostgreSQL. All methods block."""

import contextlib
import math
import os
import re
import socket
import sqlite3
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

lazy import platformdirs

from ..errors import StoreError

MEMORY_LOCATION = ":memory:"
_OPERATION_TIMEOUT = 5
RESPONSE_TIMEOUT = 7.0
"""Longer than the statement timeout, and short enough to renew a claim on a new connection before a takeover."""
_SCRUB_INTERVAL = 0.25
_SCRUB_BURST = 20
"""How many scrubs may follow each other before they are limited to one per `_SCRUB_INTERVAL`."""
_UNICODE_ENCODINGS = ("UTF8", "SQL_ASCII")  # SQL_ASCII stores the client's bytes unchanged
_SINGLE_AT_SIGN_URL = re.compile(r"postgresql://([^@/]*@)?[^@?]*(\?.*)?")
_CONNECTION_STRING = re.compile(r"://|^(postgres|postgresql|sqlite):|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE)


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Database:
    """One connection, opened on demand. SQL is written with `?` for values and `{now}` for the clock."""

    name: str
    """The location without its password, for messages."""
    errors: tuple[type[Exception], ...]
    is_remote = False
    has_erased_data = False
    """Whether private data was erased and may still be in SQLite's write-ahead log."""
    migrated_schemas: frozenset[object] = frozenset()
    """The extension schemas that this connection has found to be up to date."""
    _connection: Any = None

    def begin_transaction(self, *, durable: bool) -> None:
        """Start a transaction. A `durable` one survives a power failure, not only a process crash."""
        raise NotImplementedError

    def execute(self, sql: str, values: Sequence[object] = ()) -> Cursor:
        raise NotImplementedError

    def commit(self) -> None:
        self.execute("COMMIT")

    def scrub_log(self) -> None:
        """If `has_erased_data`, clear the write-ahead log. Call it outside a transaction."""

    def has_table(self, name: str) -> bool:
        raise NotImplementedError

    def lock_schema(self) -> None:
        """Block other processes from creating tables until this transaction ends."""

    def is_transient_error(self, error: Exception) -> bool:
        raise NotImplementedError

    def exists(self) -> bool:
        return True

    def close(self) -> None:
        self.migrated_schemas = frozenset()
        connection = self._connection
        self._connection = None
        if connection is not None:
            with contextlib.suppress(*self.errors):
                connection.close()


class SQLite(Database):
    errors = (sqlite3.Error, OSError)
    now_sql = "((julianday('now') - 2440587.5) * 86400)"

    def __init__(self, path: str) -> None:
        self.name = path
        self._is_durable: bool | None = None
        self._next_scrub_time = -math.inf

    def begin_transaction(self, *, durable: bool) -> None:
        if self._connection is None:
            self._open_connection()
        if durable != self._is_durable:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._is_durable = durable
        self._connection.execute("BEGIN IMMEDIATE")

    def execute(self, sql: str, values: Sequence[object] = ()) -> Cursor:
        cursor: Cursor = self._connection.execute(sql.replace("{now}", self.now_sql), values)
        return cursor

    def commit(self) -> None:
        super().commit()
        # A scrub costs several commits, so under sustained load they share one. An idle engine runs the last.
        if self.has_erased_data and (now := time.monotonic()) > self._next_scrub_time:
            self._next_scrub_time = max(self._next_scrub_time, now - _SCRUB_BURST * _SCRUB_INTERVAL) + _SCRUB_INTERVAL
            self.scrub_log()

    def scrub_log(self) -> None:
        if self.has_erased_data and self._connection is not None:
            # The write-ahead log keeps old pages. If another connection blocks the checkpoint, a later call retries.
            self.execute("PRAGMA busy_timeout = 0")
            with contextlib.suppress(sqlite3.Error):
                self.has_erased_data = bool(self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
            self.execute(f"PRAGMA busy_timeout = {1000 * _OPERATION_TIMEOUT}")

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone())

    def is_transient_error(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)

    def exists(self) -> bool:
        return self.name == MEMORY_LOCATION or os.path.exists(self.name)

    def _open_connection(self) -> None:
        if not self.exists():
            # Only when missing: closing any descriptor of an open database drops this process's locks on it.
            Path(self.name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(self.name).touch(mode=0o600)
        if self.name != MEMORY_LOCATION:
            self._check_writable()
        self._connection = sqlite3.connect(
            self.name, timeout=_OPERATION_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        self._is_durable = None
        self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.execute("PRAGMA secure_delete = ON")  # overwrites erased results in the file
        self._connection.execute("PRAGMA fullfsync = ON")  # on macOS, fsync does not flush the drive's cache

    def _check_writable(self) -> None:
        """SQLite's own error names no file, and it would create -wal and -shm files with the read-only mode."""
        database = os.path.realpath(self.name)
        paths = [database, f"{database}-wal", f"{database}-shm"]
        if not all(map(os.path.exists, paths)):
            paths.append(os.path.dirname(database))
        is_writable = partial(os.access, mode=os.W_OK, effective_ids=os.access in os.supports_effective_ids)
        for path in paths:
            # Checked twice, because another process may create or delete the file between two system calls.
            if not is_writable(path) and os.path.exists(path) and not is_writable(path):
                raise PermissionError(f"{path} is not writable by this user")


class PostgreSQL(Database):
    is_remote = True
    _statement_start_time = math.inf

    def __init__(self, url: str, response_timeout: float) -> None:
        """The connection is closed if a statement has no response in `response_timeout` seconds."""
        self.response_timeout = response_timeout
        try:
            import psycopg
        except ImportError:
            raise StoreError("A PostgreSQL store needs psycopg. Install session-router[postgres].") from None
        self._psycopg = psycopg
        self.errors = (psycopg.Error,)
        settings: dict[str, Any] | None = None
        with contextlib.suppress(psycopg.Error, UnicodeError):  # its message quotes the URL, including the password
            settings = psycopg.conninfo.conninfo_to_dict(url)
        self._settings = settings or {}
        host, port, database = (self._settings.get(part, "") for part in ("host", "port", "dbname"))
        # An unescaped @ or / turns the rest of a password into a host, port or database, which errors would quote.
        if settings is None or not (_SINGLE_AT_SIGN_URL.fullmatch(url) and re.fullmatch(r"[\d,]*", port)):
            raise StoreError(
                "The store's URL must look like postgresql://user:password@host/database. "
                "In a password, write @ as %40, / as %2F and % as %25."
            )
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"

    def begin_transaction(self, *, durable: bool) -> None:
        if self._connection is None:
            self._open_connection()
        # A process that is paused or disconnected mid-transaction must not hold its row locks indefinitely.
        idle_timeout_ms = math.ceil(1000 * min(_OPERATION_TIMEOUT, self.response_timeout))
        statements = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL statement_timeout = '{_OPERATION_TIMEOUT}s';"
            f"SET LOCAL idle_in_transaction_session_timeout = {idle_timeout_ms};"
        )
        if durable:  # every other value of synchronous_commit already waits for the disk
            statements += (
                "SELECT set_config('synchronous_commit', 'on', true) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )
        self._execute_timed(statements)

    def execute(self, sql: str, values: Sequence[object] = ()) -> Cursor:
        sql = sql.replace("?", "%s").replace("{now}", "extract(epoch FROM clock_timestamp())::float8")
        return self._execute_timed(sql, values)

    def close(self) -> None:
        if self._connection is not None:
            self._close_event.set()
            self._watchdog.join()
        super().close()

    def _open_connection(self) -> None:
        defaults = {
            "connect_timeout": _OPERATION_TIMEOUT,
            "tcp_user_timeout": 2000 * _OPERATION_TIMEOUT,
            "keepalives_idle": 5,
        }
        settings: dict[str, Any] = defaults | self._settings | {"client_encoding": "UTF8"}
        connection = self._psycopg.connect(**settings, autocommit=True, prepare_threshold=None)
        encoding = connection.info.parameter_status("server_encoding")
        if encoding and encoding not in _UNICODE_ENCODINGS:
            connection.close()
            raise StoreError(
                f"The store at {self.name} has the encoding {encoding}, which cannot hold every tool result. "
                "Use a database created with ENCODING 'UTF8'."
            )
        self._close_event = threading.Event()
        self._watchdog = threading.Thread(
            target=self._enforce_response_timeout, args=[connection], name="session-router watchdog", daemon=True
        )
        self._watchdog.start()
        self._connection = connection

    def _enforce_response_timeout(self, connection: Any) -> None:
        """Shut down the socket of a stalled statement. A frozen server or pooler still answers TCP keepalives.

        This is a thread and not a task, because claims are renewed without the event loop.
        """
        while not self._close_event.wait(self.response_timeout / 10):
            if time.monotonic() - self._statement_start_time > self.response_timeout:
                with (
                    contextlib.suppress(OSError, *self.errors),
                    socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
                ):
                    duplicate.shutdown(socket.SHUT_RDWR)

    def _execute_timed(self, sql: str, values: Sequence[object] | None = None) -> Cursor:
        self._statement_start_time = time.monotonic()
        try:
            cursor: Cursor = self._connection.execute(sql, values)
        except self._psycopg.OperationalError as error:
            if self._connection.closed and time.monotonic() - self._statement_start_time > self.response_timeout:
                raise self._psycopg.OperationalError(f"no response in {self.response_timeout:g} seconds") from error
            raise
        finally:
            self._statement_start_time = math.inf
        return cursor

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT to_regclass(?)", [name]).fetchone()[0])

    def lock_schema(self) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtext('session_router'))")

    def is_transient_error(self, error: Exception) -> bool:
        idle_timeout_error = self._psycopg.errors.IdleInTransactionSessionTimeout
        return isinstance(error, self._psycopg.OperationalError | idle_timeout_error)


def resolve_location(location: str | os.PathLike[str] | None) -> str:
    """Return the canonical form of `location`: `:memory:`, an absolute path or a PostgreSQL URL."""
    if location is None:
        location = os.environ.get("SESSION_ROUTER_STORE", "").strip() or _get_default_path()
    text = os.fspath(location)
    scheme, separator, rest = text.strip().partition("://")
    if separator and scheme.lower() in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    if scheme.lower() == "sqlite" and rest.startswith("/"):
        text = rest[1:]
    # If a mistyped URL were used as a file name, each machine would silently get a separate store.
    if not text.strip() or _CONNECTION_STRING.search(text):
        raise StoreError(
            "The store location must be a path, sqlite:///path, postgresql://user@host/database or :memory:."
        )
    return text if text == MEMORY_LOCATION else os.path.abspath(os.path.expanduser(text))


def create_database(location: str, response_timeout: float = RESPONSE_TIMEOUT) -> Database:
    """`location` is a result of `resolve_location`."""
    return PostgreSQL(location, response_timeout) if location.startswith("postgresql://") else SQLite(location)


def _get_default_path() -> Path:
    return platformdirs.user_state_path("session-router", appauthor=False) / "store.db"
