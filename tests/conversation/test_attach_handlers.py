"""A conversation's `on_attach` handlers are isolated from the caller of `send`."""

import anyio
import pytest

pytestmark = pytest.mark.anyio


async def test_attach_handler_runs_in_its_own_task(router, create_conversation):
    task_ids = []

    @router.on_attach
    async def record_task_id(ctx):
        task_ids.append(anyio.get_current_task().id)

    await create_conversation().send("Hi")
    assert len(task_ids) == 1
    assert task_ids[0] != anyio.get_current_task().id
