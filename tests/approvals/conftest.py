"""Fixtures for the approval tests, which run in real time because they use real databases."""

import gc
import threading
from pathlib import Path

import pytest

from session_router import Store
from session_router.testing import Simulator

from ..postgres import postgres  # noqa: F401
from ..store.conftest import common_database  # noqa: F401
from ..store.support import execute_sql
from .slack_support import MockSlackServer
from .support import ApprovalHarness


def pytest_collection_modifyitems(items):
    """Run trio on SQLite only: the inbox's code does not depend on the combination of event loop and database."""

    def is_redundant(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_trio_on_postgresql = params.get("anyio_backend") == "trio" and params.get("location") == "postgresql"
        return is_trio_on_postgresql and item.path.parent == Path(__file__).parent

    items[:] = [item for item in items if not is_redundant(item)]


@pytest.fixture
def location(request, tmp_path):
    """The location of an empty store: SQLite, or each database if the test is marked `on_each_database`."""
    if getattr(request, "param", None) != "postgresql":
        return str(tmp_path / "store.db")
    url = request.getfixturevalue("common_database")
    execute_sql(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return url


@pytest.fixture
async def approval_harness(anyio_backend, location):
    async with Simulator(fail_fast=False) as sim, sim.client() as client, Store(location) as approver_store:
        yield ApprovalHarness(sim, client, location, approver_store)


@pytest.fixture
def slack(location):
    with MockSlackServer(location) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()
    if server.has_http_error:
        gc.collect()  # collect slack_sdk's unclosed responses while the test's warning filter applies
