"""File transfers on real sockets, against aiohttp's server and with the official SDK."""

import contextlib
import io
import pathlib
import threading

import anthropic
import anyio
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.files import run_benchmark
from session_router import APIConnectionError, Client, SessionFile
from session_router._http.files import download_file, upload_file
from session_router.testing import Quirks

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CONTENT = bytes(range(256)) * 4000


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[False, True], ids=["httpx", "aiohttp"])
def open_client(request):
    @contextlib.asynccontextmanager
    async def serve_and_open(handle_request, **options):
        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{path:.*}", handle_request)
        async with (
            TestServer(app, host="127.0.0.1") as server,
            Client("key", base_url=str(server.make_url("")), aiohttp=request.param, **options) as client,
        ):
            yield client

    return serve_and_open


def build_file(client):
    return SessionFile(client, "file_1", "a.bin", "a.bin", len(CONTENT), None)


async def send_half(request, *, has_length):
    headers = {"content-length": str(len(CONTENT))} if has_length else {}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    await response.write(CONTENT[: len(CONTENT) // 2])
    return response


async def test_upload_is_sent_again_from_its_start(open_client, tmp_path):
    forms = []

    async def drop_first_upload(request):
        if not forms:
            forms.append(await request.content.readexactly(100_000))
            request.transport.abort()
            return web.Response()
        form = await request.post()
        with form["file"].file as file:
            forms.append((form["file"].filename, file.read(), form["expires_in_seconds"]))
        return web.json_response({"id": "file_1"})

    (tmp_path / "a").write_bytes(CONTENT)
    async with open_client(drop_first_upload) as client:
        assert await upload_file(client, 'größe "1".csv', tmp_path / "a") == "file_1"
    assert forms[1:] == [("größe _1_.csv", CONTENT, "7776000")]


async def test_file_that_shrinks_during_its_upload_is_an_error(open_client, tmp_path):
    async def truncate_source(request):
        path.write_bytes(b"")
        with contextlib.suppress(OSError):
            async for _ in request.content.iter_any():
                pass
        return web.json_response({"id": "file_1"})

    path = tmp_path / "a"
    with path.open("wb") as file:
        file.truncate(100_000_000)
    async with open_client(truncate_source, max_retries=0) as client:
        with pytest.raises(OSError, match="truncated during its upload"):
            await upload_file(client, "a", path)


@pytest.mark.parametrize("has_length", [True, False])
async def test_truncated_download_is_retried_or_leaves_no_file(open_client, tmp_path, has_length):
    request_count = 0

    async def truncate_three_responses(request):
        nonlocal request_count
        request_count += 1
        if request_count > 3:
            return web.Response(body=CONTENT)
        response = await send_half(request, has_length=has_length)
        response.force_close()
        return response

    async with open_client(truncate_three_responses, max_retries=1) as client:
        with pytest.raises(APIConnectionError):
            await build_file(client).save_to(tmp_path)
        assert list(tmp_path.iterdir()) == []
        assert (await build_file(client).save_to(tmp_path)).read_bytes() == CONTENT


async def test_cancelled_download_leaves_no_file(open_client, tmp_path):
    async def stall_response(request):
        await send_half(request, has_length=True)
        await anyio.sleep_forever()

    async with open_client(stall_response) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(build_file(client).save_to, tmp_path)
        while not any(path.stat().st_size for path in tmp_path.iterdir()):
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    assert list(tmp_path.iterdir()) == []


async def test_large_file_is_read_and_written_off_the_event_loop(open_client, monkeypatch):
    blocking_sizes = []

    class RecordingFile(io.BytesIO):
        def read(self, size):
            return record_size(super().read(size))

        def write(self, content):
            return super().write(record_size(content))

    def record_size(content):
        if threading.current_thread() is threading.main_thread():
            blocking_sizes.append(len(content))
        return content

    async def transfer_content(request):
        if request.method == "GET":
            return web.Response(body=CONTENT)
        assert CONTENT in await request.read()
        return web.json_response({"id": "file_1"})

    async with open_client(transfer_content) as client:
        with monkeypatch.context() as patch:
            patch.setattr(pathlib.Path, "open", lambda *_: RecordingFile(CONTENT))
            await upload_file(client, "a", pathlib.Path("a"))
        assert blocking_sizes == []
        await download_file(client, "file_1", len(CONTENT), downloaded := RecordingFile())
    assert downloaded.getvalue() == CONTENT
    assert sum(blocking_sizes) <= 2**18


async def test_write_error_is_raised_without_a_retry(open_client):
    requests = []

    async def send_content(request):
        requests.append(request)
        return web.Response(body=CONTENT)

    async with open_client(send_content) as client:
        with open(__file__, "rb") as read_only_file, pytest.raises(OSError):  # noqa: ASYNC230
            await download_file(client, "file_1", None, read_only_file)
    assert len(requests) == 1


async def test_simulator_serves_the_file_methods_of_the_sdk(sim):
    async with sim.serve() as url, anthropic.AsyncAnthropic(api_key="key", base_url=url) as sdk:
        upload = await sdk.beta.files.upload(file=("directory/größe.bin", CONTENT), expires_in_seconds=3600)
        assert (upload.filename, upload.size_bytes, upload.downloadable) == ("größe.bin", len(CONTENT), False)
        with pytest.raises(anthropic.BadRequestError, match="file_not_downloadable"):
            await sdk.beta.files.download(upload.id)
        sim_session = sim.session(resources=[{"type": "file", "file_id": upload.id}])
        assert sim_session.uploads == {upload.id: CONTENT}
        assert sim_session.fields["resources"][0]["file_id"] != upload.id
        sim_session.add_output("out.txt", "text")
        with pytest.raises(anthropic.BadRequestError, match="beta"):
            await sdk.beta.files.list(scope_id=sim_session.id)
        await anyio.sleep(sim.quirks.output_lag)
        page = await sdk.beta.files.list(scope_id=sim_session.id, betas=["managed-agents-2026-04-01"])
        output, mounted_copy = [type(file).model_validate(file.to_dict()) for file in page.data]
        assert (mounted_copy.downloadable, output.scope.id) == (False, sim_session.id)
        assert await (await sdk.beta.files.download(output.id)).read() == b"text"
        assert [file.id for file in (await sdk.beta.files.list(ids=[output.id, "other"])).data] == [output.id]
        sim.advance_timestamps(3600)
        with pytest.raises(anthropic.NotFoundError, match="file_expired"):
            await sdk.beta.files.retrieve_metadata(upload.id)
        assert (await sdk.beta.files.delete(output.id)).type == "file_deleted"


async def test_client_from_the_sdk_uploads_and_downloads(sim, router):
    sim.quirks = Quirks(output_lag=0)

    async def copy_upload(agent):
        agent.session.add_output("b", agent.session.uploads["a"])

    options = {"agent": sim.agent(copy_upload), "environment_id": sim.environment(), "files": {"a": CONTENT}}
    async with (
        sim.serve() as url,
        anthropic.AsyncAnthropic(api_key="key", base_url=url) as sdk,
        Client.from_sdk(sdk) as client,
        router.start_session(client, **options) as session,
    ):
        await session.run("Go")
        assert [await file.read_bytes() for file in await session.list_files("b")] == [CONTENT]


def test_memory_does_not_grow_with_the_file_size():
    assert all(growth_megabytes < 20 for growth_megabytes, _, _ in run_benchmark(60).values())
