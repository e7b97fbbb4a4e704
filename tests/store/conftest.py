"""Store tests run in real time, because leases and expiry use the database's clock."""

import pytest

from session_router import Store

from ..postgres import postgres, postgres_url  # noqa: F401
from ..session.conftest import client, sim  # noqa: F401
from .support import StoreHarness, execute_sql

FILES_WITH_EVERY_VARIANT = {"test_released_store.py", "test_extensions.py", "test_fault_reporting.py"}


def get_parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    """By default a store or service test runs once, on asyncio and SQLite. Its other variants are marked slow.

    Of the variants for other stores, those on trio are dropped: all stores share the code that uses the event loop.
    """
    local_items = [item for item in items if item.path.parent.name in ("store", "service")]
    tests_on_sqlite = {item.function for item in local_items if get_parameter(item, "location") == "sqlite"}
    for item in local_items:
        is_trio = get_parameter(item, "anyio_backend") == "trio"
        is_other_store = item.function in tests_on_sqlite and get_parameter(item, "location") != "sqlite"
        if is_trio and is_other_store:
            items.remove(item)
        elif (is_trio or is_other_store) and item.path.name not in FILES_WITH_EVERY_VARIANT:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def common_database(postgres):  # noqa: F811
    return postgres.create_database()


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def location(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "postgresql":
        url = request.getfixturevalue("common_database")  # faster than creating a database
        execute_sql(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return url
    return ":memory:" if request.param == "memory" else str(tmp_path / "store.db")


@pytest.fixture
async def harness(sim, client, location):  # noqa: F811
    async with Store(location) as store:
        yield StoreHarness(sim, client, store)
