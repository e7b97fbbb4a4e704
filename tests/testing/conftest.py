from ..session.conftest import sim  # noqa: F401
