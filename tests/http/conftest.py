from ..session.conftest import client, sim  # noqa: F401
