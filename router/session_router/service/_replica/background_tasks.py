"""Runs a replica together with its periodic tasks."""

import anyio

from ..._http.client import get_connection_pool, get_rate_limiter
from ..._logging import Log, describe_error
from .config import ServiceConfig
from .event_broadcaster import EventBroadcaster
from .replica import Replica
from .supervision import run_supervised
from .sweep import Sweep

_METRICS_INTERVAL = 5.0
_CONNECTION_PRUNE_INTERVAL = 5.0


async def run_replica(config: ServiceConfig, replica: Replica, broadcaster: EventBroadcaster) -> None:
    # Shielded, so that a cancelled service still releases its sessions, and its tools get `grace` seconds.
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as background_tasks:
            background_tasks.start_soon(broadcaster.run_attachments)
            background_tasks.start_soon(_run_sweeps, config, replica)
            background_tasks.start_soon(_close_idle_connections, config)
            if config.telemetry.has_metrics:
                background_tasks.start_soon(_sample_metrics, config, replica)
            await replica.run()
            background_tasks.cancel_scope.cancel()


async def _run_sweeps(config: ServiceConfig, replica: Replica) -> None:
    sweep = Sweep(config)
    interval = config.sweep_every
    while True:
        # A new leader sweeps immediately. Otherwise frequent deployments could postpone the sweep indefinitely.
        while not replica.is_leader:
            await anyio.sleep(min(interval, 1))
        try:
            await run_supervised(sweep)
        except Exception as error:
            Log().warning("could not check the parked sessions", **describe_error(error))
        await anyio.sleep(interval)


async def _close_idle_connections(config: ServiceConfig) -> None:
    while True:
        await anyio.sleep(_CONNECTION_PRUNE_INTERVAL)
        try:
            await run_supervised(get_connection_pool(config.client).prune_idle_clients)
        except Exception as error:  # raised by a user-supplied transport
            Log().warning("could not close an idle connection", **describe_error(error))


async def _sample_metrics(config: ServiceConfig, replica: Replica) -> None:
    while True:
        attachments = (
            owned_session.attachment for owned_session in replica.owned_sessions.values() if owned_session.attachment
        )
        config.telemetry.record_gauges(attachments, get_rate_limiter(config.client))
        await anyio.sleep(_METRICS_INTERVAL)
