"""Virtual time on a real database."""

import anyio
import pytest

from session_router._store.worker import Worker


@pytest.fixture(autouse=True)
def inline_worker_threads(monkeypatch):
    """Run the store's statements on the event loop, so that the virtual clock cannot advance during one."""

    async def run_inline(function, *args, **options):
        await anyio.lowlevel.checkpoint()
        return function(*args)

    def run_job_inline(worker, function, token, on_done):
        function()
        on_done()

    monkeypatch.setattr(anyio.to_thread, "run_sync", run_inline)
    monkeypatch.setattr(Worker, "submit_job", run_job_inline)
