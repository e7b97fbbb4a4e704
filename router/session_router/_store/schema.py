"""The records table, and the migration of it and of extension tables."""

from collections.abc import Sequence

from ..errors import StoreError
from .databases import Database

# Never edit a released step. A new version appends one.
RECORD_MIGRATIONS = (
    (
        """
        CREATE TABLE session_router_records (
            scope TEXT NOT NULL,
            kind TEXT NOT NULL,
            name TEXT NOT NULL,
            fingerprint TEXT NOT NULL,
            holder TEXT,
            lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
            overdue INTEGER NOT NULL DEFAULT 0,
            value TEXT,
            closed INTEGER NOT NULL DEFAULT 0,
            expires_at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (scope, name, kind, fingerprint)
        )
        """,
        "CREATE INDEX session_router_records_expiry ON session_router_records (expires_at)",
        "CREATE INDEX session_router_records_scope ON session_router_records (scope, expires_at)",
    ),
)


def apply_migrations(db: Database, steps: Sequence[Sequence[str]], *, extension_name: str | None = None) -> None:
    """Run the `steps` that `db` has not run yet, for the extension's tables or else for the records table."""
    is_extension = extension_name is not None
    version_table = "session_router_extensions" if is_extension else "session_router_schema"
    version_rows = f"{version_table} WHERE name = ?" if is_extension else version_table
    key = [extension_name] if is_extension else []
    db.lock_schema()
    if not db.has_table(version_table):  # checked first, because the role may lack the CREATE privilege
        name_column = "name TEXT PRIMARY KEY, " if is_extension else ""
        db.execute(f"CREATE TABLE IF NOT EXISTS {version_table} ({name_column}version INTEGER NOT NULL)")
    stored_version = db.execute(f"SELECT max(version) FROM {version_rows}", key).fetchone()[0] or 0
    if stored_version > len(steps):
        description = (
            f"version {stored_version} of the tables of {extension_name}"
            if is_extension
            else f"schema version {stored_version}"
        )
        raise StoreError(
            f"The store at {db.name} has {description}, which is newer than this release's {len(steps)}. "
            f"Upgrade{'' if is_extension else ' session-router'}, or use another store."
        )
    for step in steps[stored_version:]:
        for statement in step:
            db.execute(statement)
    # The records table's version is always rewritten, so that a read-only store fails on its first transaction.
    if stored_version < len(steps) or not is_extension:
        db.execute(f"DELETE FROM {version_rows}", key)
        db.execute(f"INSERT INTO {version_table} VALUES ({'?, ' * len(key)}?)", [*key, len(steps)])
