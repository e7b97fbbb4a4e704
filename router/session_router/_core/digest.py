"""The hashes under which calls, keys, events, outcomes and session snapshots are stored."""

import hashlib
import json

_encode_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def compute_digest(*parts: object) -> str:
    """Hash the `repr` of `parts`. The result is stored, so neither the algorithm nor a caller's parts may change."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def compute_sha256(*parts: object) -> str:
    """Hash JSON values, regardless of the order of their keys. The result is stored, so it must not change."""
    return hashlib.sha256(_encode_sorted_json(parts).encode()).hexdigest()
