"""Records each request's Slack message, so that only one replica posts it and any replica can update it."""

import json

from attrs import frozen

from session_router import Schema, Transaction

from ._request_schema import REQUESTS
from ._request_schema import SCHEMA as REQUEST_SCHEMA

LEASE_SECONDS = 30.0
"""The duration of a process's exclusive lease on a message or on a rate limit."""

_TABLE = "session_router_slack_posts"
_KEY_CONDITION = "board = ? AND request = ?"
_CORRECTION_PERIOD_SECONDS = 7 * 86400
"""How long the message of an allowed request is tracked, in case the router overrules the allow."""
_REQUEST_VERSION = "r.state || r.change_count"
_BASE_SCHEMA = Schema(
    "approvals in Slack",
    [
        [
            f"""
            CREATE TABLE {_TABLE} (
                board TEXT NOT NULL,
                request TEXT NOT NULL,
                channel TEXT,
                ts TEXT,
                lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
                PRIMARY KEY (board, request)
            )
            """
        ]
    ],
)
SCHEMA = Schema(
    "Slack message versions",
    [[f"ALTER TABLE {_TABLE} ADD COLUMN {column} TEXT NOT NULL DEFAULT ''" for column in ("version", "digest")]],
    requires=[_BASE_SCHEMA, REQUEST_SCHEMA],
)


@frozen
class Post:
    """A request's message, which does not exist yet if `ts` is None."""

    channel: str | None
    ts: str | None
    digest: str
    """The hash of the message's content."""
    version: str
    """The request's state and change count, read no later than the content."""


@frozen
class PostTable:
    """The messages of one inbox in one channel."""

    inbox_name: str
    channel: str

    @property
    def scope(self) -> str:
        """The value of the column `board`."""
        return json.dumps([self.inbox_name, self.channel])

    def list_unposted(self, tx: Transaction) -> list[str]:
        """Return the pending requests that have no message and no lease, oldest first."""
        rows = tx.execute(
            f"SELECT r.id FROM {REQUESTS} AS r LEFT JOIN {_TABLE} AS p ON p.board = ? AND p.request = r.id "
            "WHERE r.inbox = ? AND r.state = 'pending' AND p.ts IS NULL AND coalesce(p.lease_until, 0) < {now} "
            "ORDER BY r.asked_at, r.id",
            [self.scope, self.inbox_name],
        )
        return [id for (id,) in rows.fetchall()]

    def list_outdated(self, tx: Transaction) -> list[str]:
        """Return the requests whose row has no lease and must be updated or deleted, oldest message first."""
        tx.execute(
            f"DELETE FROM {_TABLE} AS p WHERE board = ? AND lease_until < {{now}} AND EXISTS (SELECT 1 FROM {REQUESTS} "
            f"AS r WHERE r.id = p.request AND p.version = {_REQUEST_VERSION} AND r.settled_at < {{now}} - ?)",
            [self.scope, _CORRECTION_PERIOD_SECONDS],
        )
        rows = tx.execute(
            f"SELECT p.request FROM {_TABLE} AS p LEFT JOIN {REQUESTS} AS r ON r.id = p.request "
            "WHERE p.board = ? AND p.lease_until < {now} AND (r.id IS NULL "
            f"OR (p.version <> {_REQUEST_VERSION} AND (p.ts IS NOT NULL OR r.state <> 'pending'))) ORDER BY p.ts",
            [self.scope],
        )
        return [id for (id,) in rows.fetchall()]

    def acquire_lease(self, tx: Transaction, id: str) -> Post | None:
        """Lease a request's message and return it with the request's current version, or None if it is leased."""
        key = [self.scope, id]
        tx.execute(f"INSERT INTO {_TABLE} (board, request) VALUES (?, ?) ON CONFLICT DO NOTHING", key)
        leased = tx.execute(
            f"UPDATE {_TABLE} SET lease_until = {{now}} + ? WHERE {_KEY_CONDITION} AND lease_until < {{now}} "
            "RETURNING channel, ts, digest",
            [LEASE_SECONDS, *key],
        ).fetchall()
        if not leased:
            return None
        channel, ts, digest = leased[0]
        version = tx.execute(f"SELECT {_REQUEST_VERSION} FROM {REQUESTS} AS r WHERE id = ?", [id]).fetchone()
        return Post(channel, ts, digest, version[0] if version else "")

    def record_message(self, tx: Transaction, id: str, post: Post) -> None:
        tx.execute(
            f"UPDATE {_TABLE} SET channel = ?, ts = ?, digest = ?, version = ?, lease_until = 0 WHERE {_KEY_CONDITION}",
            [post.channel, post.ts, post.digest, post.version, self.scope, id],
        )

    def release_lease(self, tx: Transaction, id: str) -> None:
        tx.execute(f"UPDATE {_TABLE} SET lease_until = 0 WHERE {_KEY_CONDITION}", [self.scope, id])

    def delete_message(self, tx: Transaction, id: str) -> None:
        tx.execute(f"DELETE FROM {_TABLE} WHERE {_KEY_CONDITION}", [self.scope, id])
