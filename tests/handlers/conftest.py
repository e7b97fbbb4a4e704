from ..session.conftest import client, router, sim  # noqa: F401
