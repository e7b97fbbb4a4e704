"""By default, tests use virtual time and an in-memory store. test_databases.py uses SQLite and PostgreSQL."""

import pytest

from session_router import Router, Store
from session_router.testing import Simulator

from ..postgres import postgres  # noqa: F401
from ..store.conftest import common_database, location, pytest_collection_modifyitems  # noqa: F401
from .support import Cluster


@pytest.fixture
async def sim(anyio_backend):
    async with Simulator(fail_fast=False) as simulator:
        yield simulator


@pytest.fixture
def router():
    return Router()


@pytest.fixture
async def cluster(sim, router):
    async with Store(":memory:") as store, Cluster(sim, router, store) as cluster:
        yield cluster
