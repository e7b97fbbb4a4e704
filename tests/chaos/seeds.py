"""Selects the trial of a seed, and runs it deterministically on a virtual clock."""

import logging
import sqlite3
from functools import partial
from random import Random
from unittest import mock
from uuid import UUID

import anyio
import trio

from ..clocks import build_virtual_time_options
from .deferral_trial import DeferralTrial
from .finished_trial import FinishedSessionTrial
from .history_trial import HistoryTrial
from .report_trial import BasicReportTrial, HistoryReportTrial, ServiceReportTrial
from .service_trial import ServiceTrial
from .trial import Trial

FIRST_EXTENDED_SEED = 10_000
"""Lower seeds run the basic trial. From this seed on, pairs of seeds alternate between the other two trials."""
FIRST_DEFERRAL_SEED = 1_000_000
FIRST_FINISHED_SESSION_SEED = 2_000_000
FIRST_REPORT_SEED = 3_000_000
_START_JULIAN_DAY = 2_461_000.5
_SECONDS_PER_DAY = 86_400


def select_trial_class(seed):
    if seed >= FIRST_REPORT_SEED:
        return (BasicReportTrial, HistoryReportTrial, ServiceReportTrial)[seed % 3]
    if seed >= FIRST_FINISHED_SESSION_SEED:
        return FinishedSessionTrial
    if seed >= FIRST_DEFERRAL_SEED:
        return DeferralTrial
    if seed < FIRST_EXTENDED_SEED:
        return Trial
    return HistoryTrial if seed % 4 < 2 else ServiceTrial


def run_seed(seed):
    """Return a summary of each request, which depends only on `seed`, or raise `GuaranteeViolation`."""
    backend = "trio" if seed % 2 else "asyncio"
    trio._core._run._r.seed(seed)
    token_rng = Random(f"tokens {seed}")
    with (
        mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch("session_router._backoff._jitter", Random(seed)),
        mock.patch("session_router.testing._state.runtime.uuid4", lambda: UUID(int=0)),
        mock.patch("secrets.token_hex", lambda byte_count: token_rng.randbytes(byte_count).hex()),
        mock.patch("sqlite3.connect", partial(_connect_with_virtual_clock, sqlite3.connect)),
        mock.patch.object(logging.getLogger("session_router"), "disabled", True),
    ):
        trial = select_trial_class(seed)(seed)
        return anyio.run(trial.run, backend=backend, backend_options=build_virtual_time_options(backend))


def _connect_with_virtual_clock(connect, *args, **kwargs):
    """Make the database's clock follow the event loop's, so that leases and deadlines expire in virtual time."""
    connection = connect(*args, **kwargs)
    connection.create_function("julianday", 1, lambda _: _START_JULIAN_DAY + anyio.current_time() / _SECONDS_PER_DAY)
    return connection
