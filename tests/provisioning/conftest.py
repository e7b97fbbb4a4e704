"""These tests run in virtual time against the simulator, unless a module overrides `anyio_backend`."""

import pytest

from ..session.conftest import client, router, sim, virtual_time  # noqa: F401
from .support import TOOLSET, reply


@pytest.fixture
def start(sim, client, router):  # noqa: F811
    """Call `router.start_session`, by default for a new agent that has the built-in tools."""

    def start_session(script=reply, **options):
        options.setdefault("environment_id", sim.environment())
        if "agent" not in options:
            options["agent"] = sim.agent(script, tools=[TOOLSET])
        return router.start_session(client, **options)

    return start_session
