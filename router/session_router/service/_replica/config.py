"""The options and dependencies that the components of a service share."""

from attrs import frozen

from ..._http.client import Client
from ..._router import Router
from ..._session.attachment import AttachmentOptions
from ..._store.store import Store
from .._storage.session_table import SessionTable
from .telemetry import Telemetry


@frozen(kw_only=True)
class ServiceConfig:
    router: Router
    client: Client
    store: Store
    table: SessionTable
    options: AttachmentOptions
    telemetry: Telemetry
    lease: float
    poll: float
    park_after: float
    sweep_every: float
