"""Resolution and validation of store locations."""

import stat
import traceback

import pytest

from session_router import Router, Store, StoreError

from ..session.support import record_events

pytestmark = pytest.mark.anyio


@pytest.fixture
def location():
    return ":memory:"


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """An empty directory that is both HOME and the working directory."""
    monkeypatch.delenv("SESSION_ROUTER_STORE")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


async def test_default_store_is_created_on_first_use_with_private_permissions(harness, home_directory):
    observer_router = Router()
    record_events(observer_router)
    call = harness.emit_call()
    async with harness.attach(observer_router, store=None) as session:
        with pytest.raises(TimeoutError):
            await session.wait(timeout=0.05, on_timeout="detach")
    assert not list(home_directory.iterdir())
    async with harness.attach(store=None):
        await harness.wait_for_result(call)
        (directory,) = home_directory.rglob("session-router")
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in directory.iterdir()} == {0o600}


async def test_equivalent_locations_resolve_to_one_store(harness, home_directory, monkeypatch):
    path = home_directory / "a directory" / "s.db"
    monkeypatch.setenv("SESSION_ROUTER_STORE", str(path))
    locations = [
        path,
        str(path),
        "a directory/s.db",
        "~/a directory/s.db",
        f"sqlite:///{path}",
        "sqlite:///a directory/s.db",
    ]
    for store_location in [*locations, None]:
        async with harness.attach(harness.create_router(key="order"), store=store_location):
            assert await harness.call_charge() == "receipt 1"
    assert [entry.name for entry in home_directory.iterdir()] == ["a directory"]


@pytest.mark.parametrize("store_location", [":memory:", "sqlite:///:memory:"])
async def test_memory_store_writes_no_file(harness, home_directory, store_location):
    for number in (1, 2):
        async with harness.attach(harness.create_router(key="order"), store=store_location):
            assert await harness.call_charge() == f"receipt {number}"
    assert not list(home_directory.iterdir())


async def test_postgres_and_postgresql_schemes_are_equivalent(harness, postgres_url):
    for url in (postgres_url, postgres_url.replace("postgresql:", "postgres:") + "\n"):
        async with harness.attach(harness.create_router(key="order"), store=url):
            assert await harness.call_charge() == "receipt 1"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "sqlite://",
        "sqlite://two/slashes",
        "sqlite:store.db",
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql+psycopg://me:hunter2@127.0.0.1/db",
        '"postgresql://me:hunter2@127.0.0.1/db"',
        "postgresql:/me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        "postgresql://me:a@hunter2@127.0.0.1/db",
        "postgresql://me:1/hunter2@127.0.0.1/db",
        "postgresql://me:hunter2%zz@127.0.0.1/db",
        "postgresql://me:hunter2/db",
    ],
)
def test_invalid_location_raises_without_quoting_it(text):
    with pytest.raises(StoreError, match="postgresql://user") as raised:
        Store(text)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
