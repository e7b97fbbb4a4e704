"""The public `Store`, and the runtime's accessors for it."""

import os
from collections.abc import Callable
from typing import Self

from anyio.lowlevel import RunVar

from .backend import StoreBackend
from .databases import create_database, resolve_location
from .extensions import Schema, Transaction

LEASE = 10.0
"""Seconds for which a claim is valid without renewal."""

_shared_stores: RunVar[dict[str, Store]] = RunVar("session_router.stores")


class Store:
    """The database in which calls are claimed and answers are saved.

    `attach(store=...)` also accepts a location. Create a `Store` and enter it with `async with` to keep its
    connection, or its in-memory data, from one attach to the next. It serves one event loop at a time.

    Args:
        location: A path, a `sqlite:///` or `postgresql://` URL, or `:memory:`. Defaults to SESSION_ROUTER_STORE,
            then `session-router/store.db` in the user's state directory.

    Raises:
        StoreError: `location` is invalid, or it is a PostgreSQL URL and psycopg is not installed.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self._location = resolve_location(location)
        self._backend = StoreBackend(create_database(self._location), LEASE)

    @classmethod
    def get_shared_store(cls, location: str | os.PathLike[str] | None) -> Store:
        """Return the event loop's store for a location, so that sessions share a connection and commits.

        Args:
            location: As for `Store`.

        Raises:
            StoreError: As for `Store`.
        """
        if _shared_stores.get(None) is None:
            _shared_stores.set({})
        stores = _shared_stores.get()
        location = resolve_location(location)
        if location not in stores:
            stores[location] = cls(location)
        return stores[location]

    async def __aenter__(self) -> Self:
        self._backend.add_reference()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._backend.remove_reference():
            return
        if (stores := _shared_stores.get(None)) and stores.get(self._location) is self:
            del stores[self._location]
        await self._backend.aclose()

    @property
    def name(self) -> str:
        """The location without its password, for messages."""
        return self._backend.name

    def is_same(self, other: Store) -> bool:
        """Whether two stores have the same location. Two in-memory stores are never the same.

        Args:
            other: The store to compare with.
        """
        return self is other or (self._location == other._location and not self._backend.is_in_memory)

    async def transact[T](self, schema: Schema, work: Callable[[Transaction], T], *, durable: bool = False) -> T:
        """Run a function atomically on an extension's tables, and return its result.

        Args:
            schema: The extension's tables, which are created or migrated first.
            work: Runs in a worker thread, and again if a commit fails or its response is lost. It must be fast,
                idempotent and access only the database. An exception that it raises rolls it back and propagates.
            durable: Whether the commit must survive a power failure, and not only a process crash.

        Raises:
            StoreError: The database is unavailable, rejects a statement, or has a newer version of `schema`.
        """
        async with self:
            return await self._backend.run_transaction(schema, work, durable=durable)


def get_backend(store: Store) -> StoreBackend:
    """Return the record and claim operations of `store`, which are not public."""
    return store._backend


def create_dedicated_store(store: Store, response_timeout: float) -> Store:
    """Return `store` on a separate connection, which is replaced after `response_timeout` seconds with no response.

    A SQLite store is returned unchanged, because it allows one writer at a time.
    """
    if not store._backend.is_remote:
        return store
    dedicated_store = Store(store._location)
    dedicated_store._backend = StoreBackend(create_database(store._location, response_timeout), LEASE)
    return dedicated_store
