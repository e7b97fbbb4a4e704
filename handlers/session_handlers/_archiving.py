"""Archives finished subagents to free their thread slots."""

from weakref import WeakKeyDictionary

import anyio

from session_router import Context, Router, Session, Thread, ThreadChange, ThreadState

_MAX_SUBAGENTS = 25


class AutoArchive(Router):
    """Archives finished subagents, longest idle first, whenever fewer than `keep_free` of the 25 slots are free.

    An idle subagent can be given more work, so none is archived while enough slots are free.

    Args:
        keep_free: The number of slots to keep free, from 1 to 25.

    Raises:
        ValueError: If `keep_free` is out of range.
    """

    def __init__(self, keep_free: int = 5) -> None:
        super().__init__()
        if not 1 <= keep_free <= _MAX_SUBAGENTS:
            raise ValueError(f"keep_free must be from 1 to {_MAX_SUBAGENTS}, not {keep_free!r}.")
        self._keep_free = keep_free
        self._locks: WeakKeyDictionary[Session, anyio.Lock] = WeakKeyDictionary()
        # run=False: a workflow run's threads use no slot, and there can be a thousand of them.
        self.on_thread(ThreadState.RUNNING, ThreadState.IDLE, run=False)(self._free_slots)

    async def _free_slots(self, change: ThreadChange, ctx: Context) -> None:
        session = ctx.session
        if session is None:  # a conversation has no subagents
            return
        async with self._locks.setdefault(session, anyio.Lock()):  # different threads' observers are concurrent
            while True:
                subagents = [thread for thread in session.threads.values() if _uses_slot(thread)]
                finished = [thread for thread in subagents if _is_finished(thread)]
                if _MAX_SUBAGENTS - len(subagents) >= self._keep_free or not finished:
                    return
                await session.archive_thread(min(finished, key=lambda thread: thread.since))


def _uses_slot(thread: Thread) -> bool:
    return thread.announced and not (thread.is_primary or thread.is_advisor or thread.run_id or thread.ended)


def _is_finished(thread: Thread) -> bool:
    return thread.state is ThreadState.IDLE and thread.stop_reason == "end_turn" and not thread.open_calls
