"""The tables of the inbox.

Replicas of an earlier release may share the table. They fail on a newer version of `_BASE_SCHEMA` and on unknown keys
in `about`, `private` and `answer`, so everything that was added since is in columns of a second schema.
"""

from session_router import Schema

REQUESTS = "session_router_approvals"
REVISIONS = "session_router_approval_revisions"

# Free text is stored as JSON, because PostgreSQL rejects NUL and both databases reject a lone surrogate.
_BASE_SCHEMA = Schema(
    "approvals",
    [
        [
            f"""
            CREATE TABLE {REQUESTS} (
                id TEXT PRIMARY KEY,
                inbox TEXT NOT NULL,
                origin TEXT NOT NULL,
                call_id TEXT NOT NULL,
                fingerprint TEXT NOT NULL,
                about TEXT NOT NULL,
                private TEXT,
                asked_at DOUBLE PRECISION NOT NULL,
                deadline DOUBLE PRECISION NOT NULL,
                state TEXT NOT NULL,
                answer TEXT,
                for_session INTEGER NOT NULL DEFAULT 0,
                receipt TEXT,
                settled_at DOUBLE PRECISION
            )
            """,
            f"CREATE INDEX {REQUESTS}_state ON {REQUESTS} (state, inbox)",
            f"CREATE INDEX {REQUESTS}_origin ON {REQUESTS} (origin, fingerprint)",
            f"CREATE INDEX {REQUESTS}_age ON {REQUESTS} (settled_at)",
        ]
    ],
)

_NEW_COLUMNS = [
    "details TEXT",
    "private_details TEXT",
    "keeps_input INTEGER NOT NULL DEFAULT 0",
    "unchecked_count INTEGER NOT NULL DEFAULT 0",
    "change_count INTEGER NOT NULL DEFAULT 0",
    "published_state TEXT NOT NULL DEFAULT ''",
    "revision BIGINT",
    # An earlier release does not clear this flag, so the database refuses its answers to a request whose rules it
    # cannot enforce. The name of the constraint appears in its error message.
    "is_guarded INTEGER NOT NULL DEFAULT 0 CONSTRAINT upgrade_session_router_to_answer_this_request "
    "CHECK (is_guarded = 0 OR (state <> 'allowed' AND state <> 'denied'))",
]
_DETAILS_SCHEMA = Schema(
    "approval details",
    [
        [
            *(f"ALTER TABLE {REQUESTS} ADD COLUMN {column}" for column in _NEW_COLUMNS),
            f"DROP INDEX {REQUESTS}_state",
            f"DROP INDEX {REQUESTS}_origin",
            f"CREATE INDEX {REQUESTS}_call ON {REQUESTS} (inbox, origin, call_id)",
            f"CREATE INDEX {REQUESTS}_resolved ON {REQUESTS} (inbox, settled_at, id) WHERE settled_at IS NOT NULL",
            f"CREATE INDEX {REQUESTS}_pending ON {REQUESTS} (inbox, asked_at, id) WHERE state = 'pending'",
            f"CREATE INDEX {REQUESTS}_deadline ON {REQUESTS} (inbox, deadline) WHERE state = 'pending'",
            f"CREATE INDEX {REQUESTS}_grant ON {REQUESTS} (inbox, origin, fingerprint) WHERE for_session = 1",
            f"CREATE INDEX {REQUESTS}_unpublished ON {REQUESTS} (inbox, asked_at) WHERE published_state <> state",
            f"CREATE INDEX {REQUESTS}_revision ON {REQUESTS} (inbox, revision, id) WHERE revision IS NOT NULL",
            f"CREATE TABLE {REVISIONS} (inbox TEXT PRIMARY KEY, revision BIGINT NOT NULL)",
        ]
    ],
    requires=[_BASE_SCHEMA],
)

NEEDS_CLOSING = "(state = 'pending' OR (private_details IS NOT NULL AND keeps_input = 0))"
"""Matches a request that must be changed when its call closes."""
SCHEMA = Schema(
    "unclosed approvals",
    [[f"CREATE INDEX {REQUESTS}_unclosed ON {REQUESTS} (inbox, origin, id) WHERE {NEEDS_CLOSING}"]],
    requires=[_DETAILS_SCHEMA],
)
