"""Tests with a session run in virtual time, against the simulator in process."""

from ..clocks import virtual_time  # noqa: F401
from ..session.conftest import client, router, sim  # noqa: F401
