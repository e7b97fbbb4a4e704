"""An owner whose attach fails waits for the server's `retry-after`."""

import anyio
import httpx
import pytest

from session_router import Service

from ..clocks import virtual_time  # noqa: F401

pytestmark = pytest.mark.anyio


async def test_failed_attach_is_retried_after_the_retry_after_limit(sim, router, cluster):
    attach_times = []

    def reject_request(request):
        if request.url.path.endswith("/stream"):
            attach_times.append(anyio.current_time())
        return httpx.Response(429, headers={"retry-after": "86400"})

    async with (
        sim.client(transport=httpx.MockTransport(reject_request)) as client,
        Service(router, client, store=cluster.store) as service,
    ):
        await service.add("sesn_1")
        await anyio.sleep(320)
    assert [time - attach_times[0] for time in attach_times] == pytest.approx([0, 300], abs=5)
