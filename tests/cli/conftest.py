import pytest

from .support import POLICY, Shell


@pytest.fixture
def anyio_backend():
    return "asyncio"  # the command has its own loop, in its own thread or process


@pytest.fixture
def offline_shell(tmp_path):
    """A shell with no key and no server."""
    (tmp_path / "policy.toml").write_text(POLICY)
    return Shell(tmp_path)


@pytest.fixture
def shell(offline_shell, simulator_url):
    """A shell that is configured to use the simulator."""
    offline_shell.environment |= {"ANTHROPIC_BASE_URL": simulator_url, "ANTHROPIC_API_KEY": "simulated"}
    return offline_shell
