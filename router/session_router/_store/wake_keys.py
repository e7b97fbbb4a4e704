"""The wake keys of suspended handlers. Any process fires them, and a service wakes the sessions that are parked.

A row is due once `wake_at` has passed, and stays due until a service consumes it. A key that is fired before its
session is parked therefore still wakes the session.
"""

from .databases import Database

WAKE_KEYS = "session_router_wake_keys"
_UNREGISTERED_RETENTION_SECONDS = 86400.0

# `service` is empty until a service registers the key, which it does when it parks the session.
MIGRATIONS = (
    (
        f"""
        CREATE TABLE {WAKE_KEYS} (
            session TEXT NOT NULL,
            name TEXT NOT NULL,
            service TEXT NOT NULL,
            wake_at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (session, name)
        )
        """,
        f"CREATE INDEX {WAKE_KEYS}_due ON {WAKE_KEYS} (service, wake_at)",
    ),
)


def fire_key(db: Database, session_id: str, key: str) -> None:
    now = db.execute("SELECT {now}").fetchone()[0]  # read once, so that the index can be used
    db.execute(f"DELETE FROM {WAKE_KEYS} WHERE service = '' AND wake_at < ?", [now - _UNREGISTERED_RETENTION_SECONDS])
    db.execute(
        f"INSERT INTO {WAKE_KEYS} VALUES (?, ?, '', ?) "
        "ON CONFLICT (session, name) DO UPDATE SET wake_at = excluded.wake_at",
        [session_id, key, now],
    )


def validate_wake_key(wake_key: str) -> None:
    if not (isinstance(wake_key, str) and wake_key.isprintable() and 0 < len(wake_key) <= 200):
        raise ValueError("wake_key must be a printable string of 1 to 200 characters.")
