from ..session.conftest import call_tool, client, router, sim, virtual_time  # noqa: F401
