"""Which modules each step of a program imports."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys

def record_modules(step):
    modules[step] = sorted(sys.modules.keys() - seen)
    seen.update(sys.modules)

modules = {}
seen = set(sys.modules)
from session_router import Client, Router
record_modules("import")

import anyio
from session_router import Allow
from session_router.testing import Simulator

router = Router()

@router.on("*")
async def observe(event, ctx): ...

@router.approver
async def allow(call, ctx):
    return Allow()

@router.tool
async def look_up(order_id: str) -> str:
    "Look up an order."
    return order_id

async def script(agent):
    await agent.call("look_up", {"order_id": "7"})
    await agent.say("Done")

async def main():
    async with Simulator() as sim, sim.client() as client:
        async with router.attach(client, sim.session(script).id, store=":memory:") as session:
            record_modules("attach")
            assert (await session.run("Go")).text == "Done"
            record_modules("turn")

anyio.run(main)
print(json.dumps(modules))
"""


@pytest.fixture(scope="module")
def modules():
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM]))


def select_own_modules(names):
    return {name.removeprefix("session_router.") for name in names if name.startswith("session_router.")}


def test_import_loads_only_the_client_the_events_and_the_decorators(modules):
    names = select_own_modules(modules["import"])
    assert {name for name in names if not name.startswith(("_http", "events"))} == {
        "_backoff",
        "_dispatch",
        "_dispatch.spool",
        "_handler_api",
        "_handler_api.call_decorators",
        "_handler_api.registry",
        "_handler_api.session_decorators",
        "_logging",
        "_router",
        "errors",
    }
    libraries = {"aiohttp", "asyncio", "jsonschema", "platformdirs", "psycopg", "pydantic", "sqlite3", "structlog"}
    assert not libraries & set(modules["import"])


def test_attach_loads_no_unused_feature(modules):
    packages = {name.partition(".")[0] for name in select_own_modules(modules["attach"])}
    assert not packages & {"_cli", "_conversation", "_provisioning", "service"}


def test_first_event_and_call_load_no_module(modules):
    assert not select_own_modules(modules["turn"])
