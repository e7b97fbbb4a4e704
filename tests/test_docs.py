"""Every Python block in the README and the manual is a program that runs, and every relative link resolves."""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import anyio
import pytest

from session_router.testing import Simulator

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^ *```python\b.*?\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FENCED_BLOCK = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("*/README.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def find_python_blocks():
    for page in [page for page in PAGES if page != README]:
        text = page.read_text(encoding="utf-8")
        for block in PYTHON_BLOCK.finditer(text):
            line_count = text.count("\n", 0, block.start(1))
            # The padding makes the line numbers in a traceback equal those of the page.
            yield pytest.param("\n" * line_count + textwrap.dedent(block[1]), id=f"{get_page_id(page)}:{line_count}")


PYTHON_BLOCKS = list(find_python_blocks())


@pytest.fixture
def script_path(code, tmp_path):
    path = tmp_path / "example.py"
    path.write_text(code, encoding="utf-8")
    return path


@pytest.fixture
def isolated_environment(tmp_path):
    return {"PATH": os.defpath, "HOME": str(tmp_path), "SESSION_ROUTER_STORE": str(tmp_path / "store.db")}


def test_python_blocks_are_found():
    assert PYTHON_BLOCKS


@pytest.mark.parametrize("code", PYTHON_BLOCKS)
def test_block_runs_in_process(script_path, isolated_environment, monkeypatch):
    monkeypatch.chdir(script_path.parent)
    monkeypatch.setattr(sys, "argv", [script_path.name])
    with mock.patch.dict(os.environ, isolated_environment, clear=True):
        runpy.run_path(str(script_path), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("code", PYTHON_BLOCKS)
def test_block_runs_in_new_interpreter(script_path, isolated_environment):
    process = subprocess.run(
        [sys.executable, script_path.name],
        cwd=script_path.parent,
        env=isolated_environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_readme_program_prints_a_typed_result(isolated_environment):
    async def report_delivery(agent):
        assert "DHL" in (await agent.call("lookup_order", {"order_id": "7"})).text
        await agent.call("submit_output", {"carrier": "DHL", "days_left": 2})

    [code] = PYTHON_BLOCK.findall(README.read_text(encoding="utf-8"))
    async with Simulator() as sim, sim.serve() as base_url:
        sim.agent(report_delivery, name="support")
        environment = isolated_environment | {"ANTHROPIC_BASE_URL": base_url, "ANTHROPIC_API_KEY": "test"}
        process = await anyio.run_process([sys.executable, "-c", code], env=environment, stderr=None)
    assert process.stdout == b"Delivery(carrier='DHL', days_left=2)\n"


def read_prose(page):
    return FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


def is_valid_link(page, link):
    file_name, _, anchor = link.partition("#")
    target = page.parent / file_name if file_name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    assert [link for link in RELATIVE_LINK.findall(read_prose(page)) if not is_valid_link(page, link)] == []
