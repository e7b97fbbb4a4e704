"""Uploads, and listing and saving outputs."""

import math
import ntpath

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from session_router import APIError, BadRequestError, NotFoundError, Service
from session_router._handler_api.safe_files import sanitize_file_name
from session_router.testing import Quirks
from session_router.testing._state.files import FileStore

from ..clocks import wait_until
from .support import list_request_lines

pytestmark = pytest.mark.anyio

UPLOAD = "POST /v1/files"


@pytest.fixture
def list_outputs(sim, start):
    """Run a turn that writes the given pairs of name and content, and list its files."""

    async def run_and_list(*outputs):
        async def write_outputs(agent):
            for name, content in outputs:
                agent.session.add_output(name, content)

        async with start(write_outputs) as session:
            await session.run("Go")
            return await session.list_files()

    return run_and_list


async def test_agent_reads_uploads_by_name_and_its_outputs_are_saved(sim, start, tmp_path):
    content = bytes(range(256)) * 1000 + b"\r\n--\r\n"
    path = tmp_path / 'Q3 "final": größe.csv'
    path.write_bytes(content)
    sim.faults.fail(UPLOAD, 503)

    async def reverse_upload(agent):
        agent.session.add_output("reversed.bin", agent.session.uploads[path.name][::-1])

    async with start(reverse_upload, files=[path]) as session:
        await session.run("Go")
        [file] = await session.list_files()
    assert (file.name, file.size_bytes, await file.read_bytes()) == ("reversed.bin", len(content), content[::-1])
    saved_path = await file.save_to(tmp_path / "new" / "out")
    assert list(saved_path.parent.iterdir()) == [tmp_path / "new" / "out" / "reversed.bin"]
    assert saved_path.read_bytes() == content[::-1]


async def test_service_uploads_files_and_its_handlers_read_outputs(sim, client, router):
    contents = []

    async def copy_upload(agent):
        agent.session.add_output("copy.txt", agent.session.uploads["a.txt"])

    @router.on_finish
    async def read_outputs(outcome, ctx):
        contents.extend([await file.read_bytes() for file in await ctx.session.list_files()])

    async with Service(router, client, store=":memory:", name="desk") as service:
        session_id = await service.get_or_create_session(
            "ticket-1", agent=sim.agent(copy_upload), environment_id=sim.environment(), files={"a.txt": b"a"}
        )
        await service.run(session_id, "Go")
        await wait_until(lambda: contents)
    assert contents == [b"a"]


async def test_mapping_names_the_files_and_keeps_other_resources(sim, start):
    memory = {"type": "memory_store", "memory_store_id": "memstore_1"}
    async with start(files={"src/a.py": __file__, "empty": b""}, resources=[memory]) as session:
        resources = sim.sessions[session.id].fields["resources"]
    expected_paths = ["/mnt/memory/memstore_1", "/mnt/session/uploads/src/a.py", "/mnt/session/uploads/empty"]
    assert [resource["mount_path"] for resource in resources] == expected_paths


async def test_oversized_file_is_rejected_without_a_request(sim, start, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(500 * 2**20 + 1)
    with pytest.raises(ValueError, match="500 MiB"):
        async with start(files=tmp_path / "large"):
            pass
    assert sim.requests == []


async def test_failed_start_deletes_its_uploads(sim, client, start):
    sim.faults.hang(lambda request: b"slow" in request.content, seconds=1)
    sim.faults.fail(lambda request: request.path == "/v1/sessions", 400)
    with pytest.raises(BadRequestError):
        async with start(files={"a": b"a", "b": b"slow"}):
            pass
    sim.faults.fail(lambda request: b"invalid" in request.content, 400)
    with pytest.raises(BadRequestError):
        async with start(files={"a": b"a", **{str(index): b"" for index in range(10)}, "b": b"invalid"}):
            pass
    assert sum(line.startswith("DELETE") for line in list_request_lines(sim)) > 2
    assert sim.sessions == {}


@pytest.mark.slow
async def test_file_requests_have_their_own_rate_limit(sim, start):
    async with start(files={str(index): b"" for index in range(100)}):
        pass
    upload_times = [request.time for request in sim.requests if request.path == "/v1/files"]
    assert upload_times[80] < 0.01
    assert upload_times[-1] == pytest.approx(17 * 60 / (500 - 500 / 6), abs=0.2)
    assert sim.now == pytest.approx(upload_times[-1], abs=0.01)


@pytest.mark.parametrize(("lag", "expected_seconds"), [(0, 5), (4.5, 6), (8.5, 10)])
async def test_late_outputs_are_listed_across_pages(sim, list_outputs, lag, expected_seconds):
    sim.quirks = Quirks(output_lag=lag, page_size=2)
    assert sorted(file.name for file in await list_outputs(*((name, "") for name in "abcde"))) == list("abcde")
    assert sim.now == pytest.approx(expected_seconds, abs=0.1)


async def test_upload_is_not_an_output_if_the_listing_omits_downloadable(sim, start, monkeypatch):
    def add_file_without_field(*arguments, **options):
        file = add_file(*arguments, **options)
        del file.fields["downloadable"]
        return file

    add_file = FileStore.add_file
    monkeypatch.setattr(FileStore, "add_file", add_file_without_field)
    async with start(files={"input.csv": b"a"}) as session:
        sim.sessions[session.id].add_output("output.csv", "b")
        await session.run("Go")
        assert [file.name for file in await session.list_files()] == ["output.csv"]


async def test_listing_waits_for_names_and_is_bounded(sim, start):
    sim.quirks = Quirks(output_lag=30)
    async with start() as session:
        sim.sessions[session.id].add_output("late.csv", "a")
        assert await session.list_files(timeout=0) == []
        assert sim.now < 0.1
        assert await session.list_files() == []
        assert [file.name for file in await session.list_files("late.csv")] == ["late.csv"]
        with pytest.raises(TimeoutError, match=r"'other.csv' after 3 seconds"):
            await session.list_files("late.csv", "other.csv", timeout=3)
        sim.requests.clear()
        await session.list_files()
        assert list_request_lines(sim) == ["GET /v1/files"]
        with pytest.raises(TypeError, match="own argument"):
            await session.list_files(["late.csv"])


async def test_names_stay_in_the_directory_and_replace_nothing(list_outputs, tmp_path):
    directory = tmp_path / "out"
    directory.mkdir()
    (directory / "kept.txt").write_text("kept")
    (directory / "link").symlink_to(tmp_path / "target")
    (directory / "subdirectory").symlink_to(tmp_path)
    names = ["../up", str(tmp_path / "absolute"), "..\\..\\win", "C:drive", "..", "", ".", "a\0b", "CON", "nul.txt"]
    names += ["x" * 999 + ".csv", "é" * 255, "link", "subdirectory/file", "subdirectory", "kept.txt", "kept.txt"]
    files = await list_outputs(*((name, str(index)) for index, name in enumerate(names)))
    paths = [await file.save_to(directory) for file in files]
    assert sorted(int(path.read_text()) for path in paths) == list(range(len(names)))
    assert {path.resolve().parent for path in paths} == {directory}
    assert list(tmp_path.iterdir()) == [directory]
    assert (directory / "kept.txt").read_text() == "kept"
    assert {"kept-2.txt", "kept-3.txt", "_CON", "up"} <= {path.name for path in paths}


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(st.sampled_from([*"./\\: \0\n\ud800\u202e", "CON", "aux", "é" * 100, "x" * 120]) | st.text()))
def test_sanitized_name_is_one_ordinary_component(parts):
    name = sanitize_file_name("".join(parts))
    assert name.strip(". ") and not (ntpath.isreserved(name) or set(name) & set("/\\:\0"))
    assert len(name.encode()) <= 245


async def test_failed_or_cancelled_download_leaves_no_file(sim, list_outputs, tmp_path):
    [file] = await list_outputs(("a.txt", "text"))
    sim.faults.hang("GET */content")
    with anyio.move_on_after(1):
        await file.save_to(tmp_path)
    sim.faults.drop("GET */content", times=math.inf)
    with pytest.raises(APIError):
        await file.save_to(tmp_path)
    sim.faults.clear()
    next(iter(sim.sessions.values())).delete()
    with pytest.raises(NotFoundError):
        await file.save_to(tmp_path)
    assert list(tmp_path.iterdir()) == []
