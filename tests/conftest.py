import os

import pytest
import structlog
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Keep the default run short: mark the variants on PostgreSQL slow, and those on trio outside tests/dispatch."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_trio = parameters.get("anyio_backend") == "trio"
        if parameters.get("location") == "postgresql" or (is_trio and item.path.parent.name != "dispatch"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """Isolate every test from the machine's credentials, proxies and default store."""
    for name in list(os.environ):
        if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SESSION_ROUTER_STORE", str(tmp_path / "default-store.db"))
    yield
    structlog.reset_defaults()  # capturing logs leaves it configured
