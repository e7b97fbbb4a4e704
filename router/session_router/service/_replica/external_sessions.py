"""Finds or creates the one session of an external id."""

import contextlib
import json
import secrets
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from ..._core.session_labels import format_mark
from ..._handler_api.content import Content
from ..._handler_api.session import build_message_events
from ..._logging import Log, describe_error
from ..._provisioning.creation import SessionCreator
from ..._provisioning.fields import MAX_METADATA_KEYS
from ..._provisioning.request import CreateRequest
from ..._provisioning.uploads import delete_uploads, upload_files
from ..._store.extensions import Transaction
from ..._tasks import open_task_group
from ..._timing import STORE_TIMEOUT
from ...errors import APIError, NotFoundError, StoreError
from .._storage.external_ids import CreationClaim, ExternalIdRow
from .._storage.session_table import SCHEMA, RoutingState
from .config import ServiceConfig

type CreateHandler = Callable[[str | None], Awaitable[Content | list[Content] | None]]

_MAX_EXTERNAL_ID_LENGTH = 400
"""Leaves room for the token in a metadata value."""
_STATUS_TIMEOUT = 5.0
_CREATE_HANDLER_TIMEOUT = 60.0


class ExternalSession:
    """One call of `Service.get_or_create_session`."""

    def __init__(
        self,
        config: ServiceConfig,
        external_id: str,
        build_request: Callable[[], Awaitable[CreateRequest]],
        on_create: CreateHandler | None,
    ) -> None:
        is_printable = isinstance(external_id, str) and external_id.isprintable()
        if not (is_printable and external_id.strip() and len(external_id) <= _MAX_EXTERNAL_ID_LENGTH):
            raise ValueError(f"external_id must be a printable str of 1 to {_MAX_EXTERNAL_ID_LENGTH} characters.")
        self._config = config
        self._row = ExternalIdRow(config.table, external_id, config.lease, secrets.token_hex(8))
        self._build_request = build_request
        self._on_create = on_create

    async def get_or_create(self) -> str:
        previous_id, state = await self._transact(self._row.get_session)
        if previous_id and state is not RoutingState.ENDED and not await self._has_ended(previous_id):
            if state is RoutingState.REMOVED:  # pruned while the API returned 404 for it
                await self._transact(partial(self._config.table.add_session, session_id=previous_id))
            return previous_id
        while True:
            if claim := await self._transact(partial(self._row.claim_creation, previous_session_id=previous_id)):
                async with open_task_group() as tasks:
                    tasks.start_soon(self._renew_claim)
                    try:
                        await self._create_while_claimed(claim, previous_id)
                    finally:
                        tasks.cancel_scope.cancel()
            else:
                await anyio.sleep(self._config.poll)
            session_id, _ = await self._transact(self._row.get_session)
            if session_id and session_id != previous_id:
                return session_id
            previous_id = session_id

    async def _has_ended(self, session_id: str) -> bool:
        """Ask the API, because a parked session has no stream, and no event reports archiving."""
        try:
            with anyio.move_on_after(_STATUS_TIMEOUT):
                session = await self._config.client.get_session(session_id)
                return session.get("status") == "terminated" or bool(session.get("archived_at"))
        except NotFoundError:
            return True
        except APIError as error:
            if not error.transient:
                raise
        return False  # during an outage, the caller can still queue messages

    async def _create_while_claimed(self, claim: CreationClaim, previous_id: str) -> None:
        creator = None
        try:
            request = await self._build_request()
            if len(request.body.get("metadata", ())) >= MAX_METADATA_KEYS:
                raise ValueError(f"metadata can have {MAX_METADATA_KEYS - 1} keys, as one more holds the external id.")
            first_message = await self._build_first_message(previous_id)
            mark = format_mark(claim.token, self._row.external_id)
            creator = SessionCreator(self._config.client, request, mark, claim.attempt_age)
            if session_id := await creator.recover_session() or await self._create_session(creator, request):
                await self._publish_session(creator, claim, previous_id, session_id, first_message)
        except BaseException:
            release = partial(self._row.release_claim, is_unused=bool(creator and creator.has_created_nothing))
            with anyio.move_on_after(STORE_TIMEOUT, shield=True), contextlib.suppress(StoreError):
                await self._transact(release)
            raise

    async def _build_first_message(self, previous_id: str) -> str | None:
        if self._on_create is None:
            return None
        with anyio.move_on_after(_CREATE_HANDLER_TIMEOUT):
            content = await self._on_create(previous_id or None)
            return json.dumps(build_message_events((content,), None)) if content else None
        raise TimeoutError(f"on_create did not return within {_CREATE_HANDLER_TIMEOUT:g} seconds.")

    async def _create_session(self, creator: SessionCreator, request: CreateRequest) -> str | None:
        """Return None if the claim was lost."""
        resources = await upload_files(self._config.client, request.uploads)
        try:
            if await self._transact(self._row.record_attempt, durable=True):
                await creator.create_session(resources)
        finally:
            if creator.session_id is None:
                await delete_uploads(self._config.client, resources)
        return creator.session_id

    async def _publish_session(
        self, creator: SessionCreator, claim: CreationClaim, previous_id: str, session_id: str, message: str | None
    ) -> None:
        def publish(tx: Transaction) -> tuple[str, RoutingState]:
            current_id = self._row.publish_session(tx, claim.token, previous_id, session_id, message)
            return current_id, self._config.table.get_state(tx, session_id)

        current_id, state = await self._transact(publish, durable=True)
        # No session is deleted before one is published, because another holder may have found it by its mark.
        if current_id == session_id:
            await creator.delete_unused_sessions()
        elif state is RoutingState.REMOVED:  # this call was paused past its lease, and another holder was first
            try:
                await self._config.client.delete_session(session_id)
            except APIError as error:
                Log(session=session_id).warning("could not delete an unused session", **describe_error(error))

    async def _renew_claim(self) -> None:
        while True:
            await anyio.sleep(self._config.lease / 4)
            with contextlib.suppress(StoreError):  # `record_attempt` and `publish_session` detect a lost claim
                await self._transact(self._row.renew_claim)

    async def _transact[T](self, work: Callable[[Transaction], T], *, durable: bool = False) -> T:
        return await self._config.store.transact(SCHEMA, work, durable=durable)
