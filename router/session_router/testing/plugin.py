"""pytest fixtures. pytest loads this plugin wherever the package is installed, so no fixture is autouse."""

from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from .. import testing  # Its members are imported lazily, when a fixture uses them.


@pytest.fixture
def simulator_quirks() -> testing.Quirks:
    """The quirks of `simulator`. Override or parametrise it to change them."""
    return testing.Quirks()


@pytest.fixture
async def simulator(
    simulator_quirks: testing.Quirks, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> AsyncIterator[testing.Simulator]:
    """A running simulator, with the router's default store moved to a temporary file."""
    monkeypatch.setenv("SESSION_ROUTER_STORE", str(tmp_path / "session-router.db"))
    # fail_fast=True would cancel the task of anyio's test runner.
    async with testing.Simulator(quirks=simulator_quirks, fail_fast=False) as sim:
        yield sim


@pytest.fixture
async def simulator_url(simulator: testing.Simulator) -> AsyncIterator[str]:
    """The base URL at which `simulator` listens on loopback."""
    async with simulator.serve() as base_url:
        yield base_url
