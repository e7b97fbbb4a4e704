"""Restores an owned session's state from its checkpoint, and saves new checkpoints as the state changes."""

from collections.abc import Callable, Collection, Container
from typing import NoReturn

import anyio

from ..._core.state_checkpoint import can_export_state, export_state
from ..._logging import Log
from ..._session.attachment import Attachment
from ...errors import StoreError
from .._storage.checkpoints import Checkpoint, CheckpointStore, UncoveredKeys
from .._storage.session_table import FencingToken
from .._storage.stored_progress import StoredProgress

_MIN_SAVE_INTERVAL = 1.0
_SAVE_INTERVAL = 5.0
_MAX_UNSAVED_CHANGES = 500
"""With more changes, a checkpoint is due after `_MIN_SAVE_INTERVAL` instead of `_SAVE_INTERVAL`."""
_MAX_KEYS_PER_SECOND = 1000
"""Limits the write rate: a checkpoint has the keys of recent events, so a large one is saved less often."""
_RELEASE_SAVE_TIMEOUT = 1.0


async def load_resumable_checkpoint(
    checkpoints: CheckpointStore, awaited_event_ids: Collection[str]
) -> Checkpoint | None:
    """Return the checkpoint, unless it covers the end of a turn whose outcome a `run` call still awaits."""
    checkpoint = await checkpoints.load_checkpoint()
    if checkpoint is None:
        return None
    pending_ids = {*checkpoint.progress.turn_input_ids, *checkpoint.state.turn.queued_ids}
    return None if await checkpoints.covers_any_message(set(awaited_event_ids) - pending_ids) else checkpoint


class Checkpointer:
    """Saves a checkpoint only after observers have handled every event and outcome that it covers."""

    def __init__(
        self,
        checkpoints: CheckpointStore,
        fencing_token: FencingToken,
        attachment: Attachment,
        progress: StoredProgress,
        tool_names: Container[str],
        locate_uncovered_keys: Callable[[], UncoveredKeys],
    ) -> None:
        self._checkpoints = checkpoints
        self._fencing_token = fencing_token
        self._attachment = attachment
        self._progress = progress
        self._tool_names = tool_names
        self._locate_uncovered_keys = locate_uncovered_keys
        self._log = Log(session=fencing_token.session_id)
        self._saved_change_count = 0
        self._saved_digest_count = 0
        self._key_count = 0

    async def save_periodically(self) -> NoReturn:
        progress = self._progress
        # A checkpoint saves the next owner from repeating the first listing, unless that found nothing new.
        next_save_time = anyio.current_time() + (0 if progress.change_count else _SAVE_INTERVAL)
        while True:
            await progress.wait_for_changes(self._saved_change_count + 1)
            with anyio.move_on_at(next_save_time):
                await progress.wait_for_changes(self._saved_change_count + _MAX_UNSAVED_CHANGES + 1)
            while not self._can_export():
                # Only some events notify the attachment's waiters, so the condition is also polled.
                with anyio.move_on_after(_MIN_SAVE_INTERVAL):
                    await self._attachment.wait_until(self._can_export)
            await self._save_checkpoint()
            next_save_time = anyio.current_time() + _SAVE_INTERVAL
            await anyio.sleep(max(_MIN_SAVE_INTERVAL, self._key_count / _MAX_KEYS_PER_SECOND))

    async def save_before_handover(self) -> None:
        if self._progress.change_count > self._saved_change_count and self._can_save_now():
            with anyio.move_on_after(_RELEASE_SAVE_TIMEOUT, shield=True):
                await self._save_checkpoint()

    async def save_after_release(self) -> None:
        """Call this right after the session was parked or has ended, before any other event can be applied."""
        with anyio.move_on_after(_RELEASE_SAVE_TIMEOUT, shield=True):
            if self._attachment.state.turn.end_reason:
                await self._delete_checkpoint()
            elif self._can_save_now():
                await self._save_checkpoint(is_final=True)

    def _can_export(self) -> bool:
        return self._progress.can_export() and can_export_state(self._attachment.state)

    def _can_save_now(self) -> bool:
        return not self._progress.has_pending_items and self._can_export()

    async def _save_checkpoint(self, *, is_final: bool = False) -> None:
        progress = self._progress
        change_count = progress.change_count
        digests = list(progress.message_digests.items())
        checkpoint = Checkpoint(
            export_state(self._attachment.state, self._tool_names),
            progress.export_checkpoint(),
            self._fencing_token.epoch if is_final else None,
            self._locate_uncovered_keys(),
        )
        self._key_count = len(checkpoint.state.deduplicator.keys)
        if progress.has_pending_items:
            await self._attachment.drain_observers()
            if progress.is_revoked:  # observers skip the items that are left
                return
        try:
            await self._checkpoints.save_checkpoint(
                self._fencing_token, checkpoint, dict(digests[self._saved_digest_count :])
            )
        except StoreError as error:
            self._log.warning("could not save the checkpoint", reason=str(error))
        else:
            self._saved_change_count = change_count
            self._saved_digest_count = len(digests)

    async def _delete_checkpoint(self) -> None:
        try:
            await self._checkpoints.delete_checkpoint()
        except StoreError as error:
            self._log.warning("could not delete the checkpoint", reason=str(error))
