"""Serializes and paces the calls to one Slack method for one channel, across replicas and inboxes."""

from attrs import frozen

from session_router import Schema, Transaction

from ._slack_posts import LEASE_SECONDS

_TABLE = "session_router_slack_rate_limits"
_KEY_CONDITION = "channel = ? AND method = ?"
RATE_LIMIT_SCHEMA = Schema(
    "Slack rate limits",
    [
        [
            f"""
            CREATE TABLE {_TABLE} (
                channel TEXT NOT NULL,
                method TEXT NOT NULL,
                available_at DOUBLE PRECISION NOT NULL DEFAULT 0,
                PRIMARY KEY (channel, method)
            )
            """
        ]
    ],
)


@frozen
class RateLimit:
    """A stored lease that a process must hold to call `method` for `channel`."""

    channel: str
    method: str

    def acquire_lease(self, tx: Transaction) -> float | None:
        """Take the lease and return None, or return the seconds until it is available."""
        key = [self.channel, self.method]
        tx.execute(f"INSERT INTO {_TABLE} (channel, method) VALUES (?, ?) ON CONFLICT DO NOTHING", key)
        statement = f"UPDATE {_TABLE} SET available_at = {{now}} + ? WHERE {_KEY_CONDITION} AND available_at <= {{now}}"
        if tx.execute(statement, [LEASE_SECONDS, *key]).rowcount:
            return None
        (delay,) = tx.execute(f"SELECT available_at - {{now}} FROM {_TABLE} WHERE {_KEY_CONDITION}", key).fetchone()
        return max(0.0, float(delay))

    def release_lease(self, tx: Transaction, delay: float) -> None:
        """Make the lease available after `delay` seconds."""
        tx.execute(
            f"UPDATE {_TABLE} SET available_at = {{now}} + ? WHERE {_KEY_CONDITION}", [delay, self.channel, self.method]
        )
