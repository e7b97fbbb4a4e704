"""Tables that an extension keeps in the store."""

from collections.abc import Callable, Sequence

from attrs import field, frozen

from ..errors import StoreError
from . import wake_keys
from .databases import Cursor, Database
from .schema import apply_migrations


def _convert_steps(steps: Sequence[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    if any(isinstance(step, str) for step in steps):
        raise TypeError('Each step of a schema is a list of statements: Schema(name, [["CREATE TABLE ..."]]).')
    return tuple(map(tuple, steps))


@frozen(cache_hash=True)
class Schema:
    """An extension's tables, for `Store.transact`.

    Args:
        name: The name under which the store records the schema's version.
        steps: For each version, the statements that migrate to it. Never edit a released step; append a new one.
        requires: Other schemas whose tables these statements or the transactions use. They are migrated first.

    Raises:
        TypeError: A step is a string and not a list of statements.
    """

    name: str
    steps: tuple[tuple[str, ...], ...] = field(converter=_convert_steps, repr=False)
    requires: Sequence[Schema] = field(default=(), kw_only=True, repr=False, eq=False)


WAKE_KEY_SCHEMA = Schema("wake_keys", wake_keys.MIGRATIONS)


class Transaction:
    """The argument of the function that is passed to `Store.transact`. It is valid until that function returns."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def execute(self, sql: str, values: Sequence[object] = ()) -> Cursor:
        """Run a statement, and return a cursor with `rowcount`, `fetchone()` and `fetchall()`.

        Args:
            sql: The statement, with `?` for each value and `{now}` for the database's clock in Unix seconds.
            values: One value for each `?`.
        """
        return self._db.execute(sql, values)

    def now(self) -> float:
        """Return the database's clock, in Unix seconds."""
        now: float = self.execute("SELECT {now}").fetchone()[0]
        return now

    def scrub(self) -> None:
        """Record that private data was erased, so that SQLite also clears it from its write-ahead log."""
        self._db.has_erased_data = True

    def fire_wake_key(self, origin: str, wake_key: str) -> None:
        """Once this transaction commits, resume the handler that is suspended on a key, if its session is parked.

        Args:
            origin: The handler's `ctx.origin`.
            wake_key: The key that the handler passed to `Context.suspend_handler`.

        Raises:
            ValueError: `wake_key` is malformed.
        """
        wake_keys.validate_wake_key(wake_key)
        include_schema(self, WAKE_KEY_SCHEMA)
        wake_keys.fire_key(self._db, origin, wake_key)


def include_schema(tx: Transaction, schema: Schema) -> None:
    """Create or migrate the tables of `schema`, so that `tx` can use them."""
    db = tx._db
    if schema not in db.migrated_schemas:
        for required_schema in schema.requires:
            include_schema(tx, required_schema)
        apply_migrations(db, schema.steps, extension_name=schema.name)
        db.migrated_schemas |= {schema}


def run_in_savepoint[T](db: Database, schema: Schema, work: Callable[[Transaction], T]) -> T | BaseException:
    """Return the result of `work`, or roll back to a savepoint and return its exception.

    Raising would close the connection, which fails the other operations of the commit and erases an in-memory store.
    """
    db.execute("SAVEPOINT extension")
    result: T | BaseException
    previous_schemas = db.migrated_schemas
    try:
        tx = Transaction(db)
        include_schema(tx, schema)
        result = work(tx)
    except db.errors as error:
        if db.is_transient_error(error):
            raise
        reason = str(error).partition("\n")[0]  # PostgreSQL quotes the row on the following lines
        result = StoreError(f"The store at {db.name} refused a statement of {schema.name}: {reason}")
    except BaseException as error:  # even SystemExit is for this caller, not for the task that runs the commit
        result = error
    if isinstance(result, BaseException):
        db.execute("ROLLBACK TO extension")
        db.migrated_schemas = previous_schemas
    db.execute("RELEASE extension")
    return result
