"""Detects that a stored conversation belongs to another application that shares the store."""

from attrs import fields, frozen

from .._core.digest import compute_sha256
from .._http.client import Client, get_requester
from .._http.settings import CREDENTIAL_HEADERS
from ..errors import ConfigurationError


@frozen
class ClientIdentity:
    """Hashes of a client's settings, salted with the conversation's id. They are stored with the history."""

    endpoint: str
    credential: str
    """Empty if the client has no credential header, as with `auth=`."""


def compute_identity(client: Client, conversation_id: str) -> ClientIdentity:
    headers = get_requester(client).default_headers
    credentials = [headers[name] for name in sorted(CREDENTIAL_HEADERS) if name in headers]
    return ClientIdentity(
        endpoint=compute_sha256(conversation_id, client.base_url, headers.get("anthropic-workspace-id")),
        credential=compute_sha256(conversation_id, credentials) if credentials else "",
    )


def get_max_client_changes(allow_client_change: bool, *, is_default_store: bool) -> int:
    """Return how many fields of a `ClientIdentity` may differ from the stored ones.

    All of a user's applications share the default store, so any difference is ambiguous there. In a store that the
    application chose, one difference is a key rotation or a proxy change.
    """
    if allow_client_change:
        return len(fields(ClientIdentity))
    return 0 if is_default_store else 1


def check_identity(stored: ClientIdentity, current: ClientIdentity, max_changes: int) -> None:
    """Raise if the stored conversation may be another application's."""
    differences = []
    if stored.endpoint != current.endpoint:
        differences.append("base URL or workspace")
    if stored.credential != current.credential or (differences and not current.credential):
        differences.append("credential")
    if len(differences) > max_changes:
        raise ConfigurationError(
            f"The conversation with this id= was stored by a client with a different {' and '.join(differences)}. "
            "If that was another application, give this one its own store= or id=. If it was this application "
            "before a key rotation or a proxy change, pass allow_client_change=True."
        )
