"""These tests run on asyncio and trio against the simulator in process, and in virtual time by default."""

from functools import partial

import pytest

from ..clocks import virtual_time  # noqa: F401
from ..session.conftest import client, router, sim  # noqa: F401


@pytest.fixture
def create_conversation(router, client):  # noqa: F811
    """A factory for conversations with a default model and `max_tokens`."""
    return partial(router.conversation, client, model="claude-sonnet-5", max_tokens=100)
