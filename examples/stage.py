"""Provides the examples with a client and a session: on the simulator, or with `--live` on the real API.

Only the client differs. On the simulator, a script replaces the model.
"""

import os
import sys
import tempfile
from contextlib import asynccontextmanager
from unittest import mock

from session_router import Client, ConfigurationError
from session_router.testing import Simulator

IS_LIVE = "--live" in sys.argv
MODEL = "claude-sonnet-5"


@asynccontextmanager
async def open_client(script=None, replies=()):
    if IS_LIVE:
        try:
            client = Client()
        except ConfigurationError as error:
            sys.exit(str(error))
        async with client:
            yield client
        return
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, SESSION_ROUTER_STORE=f"{directory}/store.db"),
    ):
        async with Simulator() as sim, sim.client() as client:
            sim.agent(script, name="example")
            sim.messages.reply(*replies)
            yield client


@asynccontextmanager
async def serve_api(script):
    """Yield a client, and the environment variables with which another process reaches the same API."""
    if IS_LIVE:
        async with open_client() as client:
            yield client, dict(os.environ)
        return
    async with Simulator() as sim, sim.serve() as base_url, sim.client() as client:
        sim.agent(script, name="example")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
        yield client, environment | {"ANTHROPIC_BASE_URL": base_url, "ANTHROPIC_API_KEY": "simulated"}


async def create_agent_and_environment(client, **agent_fields):
    agent = await client.create_agent(name="example", model=MODEL, **agent_fields)
    environment = await client.create_environment(name=f"example-{agent['id']}")
    return agent["id"], environment["id"]


@asynccontextmanager
async def create_session(script, **agent_fields):
    async with open_client(script) as client:
        agent_id, environment_id = await create_agent_and_environment(client, **agent_fields)
        session = await client.create_session(agent_id, environment_id)
        yield client, session["id"]
