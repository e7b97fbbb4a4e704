"""session-router with deduplication, state tracking, an observer of every event, an approver, a tool and the store."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from attrs import field, frozen

from session_router import Allow, Call, Client, Context, Done, Router, Session, events

from ..trial import API_KEY, Trial, check_requirement
from ..workloads import USER_MESSAGE
from . import ClientOperations


@frozen
class RouterSide:
    name: str = "Router"
    uses_aiohttp: bool = False
    attach_options: dict[str, Any] = field(factory=dict, hash=False)
    waits_for_outcome: bool = False
    """`read_history` also includes the time until `session.wait()` returns."""

    import_statement = "from session_router import Client, Router"

    async def process_stream(self, trial: Trial) -> None:
        async with self.attach_session(trial, build_router(trial)) as session:
            await run_turn(trial, session)

    async def read_history(self, trial: Trial) -> None:
        is_replay = self.attach_options.get("replay")
        if not is_replay:
            trial.expected_ids = []  # observers receive the history only with replay=True
        async with self.attach_session(trial, build_router(trial)) as session:
            if is_replay:
                await trial.completed.wait()
            if self.waits_for_outcome:
                check_requirement(isinstance(await session.wait(), Done), "return Done from wait()")
            trial.stop_timer()
            is_finished = session.primary.stop_reason == "end_turn" and not session.open_calls
            check_requirement(is_finished, "apply the whole history to its state")

    @contextlib.asynccontextmanager
    async def open_client(self, trial: Trial) -> AsyncIterator[ClientOperations]:
        router = build_router(trial)
        async with self._create_client(trial) as client:
            post_message = partial(client.send_events, trial.session_id, [USER_MESSAGE])
            yield ClientOperations(partial(router.attach, client), post_message)

    @contextlib.asynccontextmanager
    async def attach_session(self, trial: Trial, router: Router) -> AsyncIterator[Session]:
        """Start the trial's timer, create a client and attach `router` to the trial's session."""
        trial.start_timer()
        async with (
            self._create_client(trial) as client,
            router.attach(client, trial.session_id, **self.attach_options) as session,
        ):
            yield session

    def _create_client(self, trial: Trial) -> Client:
        return Client(
            API_KEY,
            base_url=trial.url,
            trust_env=False,
            reads_per_minute=None,
            aiohttp=self.uses_aiohttp,
            verify=trial.ssl_context,
        )


def build_router(trial: Trial, *, has_approver: bool = True) -> Router:
    """Build a router that records each event in `trial`, runs the custom tool and, if `has_approver`, allows calls."""
    router = Router()

    @router.on("*")
    async def record_event(event: events.Event, ctx: Context) -> None:
        trial.record_event(event.id)

    async def allow_call(call: Call, ctx: Context) -> Allow:
        return Allow()

    @router.tool
    async def lookup_order(order_id: str) -> str:
        """Look an order up by its id."""
        return order_id

    if has_approver:
        router.approver(allow_call)
    return router


async def run_turn(trial: Trial, session: Session) -> None:
    """Restart the timer, send the message and wait for the last expected event."""
    trial.start_timer()
    await session.send(*USER_MESSAGE["content"])
    await trial.completed.wait()
