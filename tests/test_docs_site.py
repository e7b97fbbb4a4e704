"""The documentation site builds without warnings, and its API reference covers every public name."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
SITE_SOURCES = ["docs", "handlers", "router", "scripts"]
PAGE_NAMES = {
    "session_router": "session-router",
    "session_router.events": "events",
    "session_router.testing": "testing",
    "session_router.service.web": "service-web",
    "session_router.service.webhooks": "service-webhooks",
    "session_handlers": "session-handlers",
    "session_handlers.approvals": "approvals",
    "session_handlers.approvals.web": "approvals-web",
    "session_handlers.approvals.slack": "approvals-slack",
    "session_handlers.inert": "inert",
}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A copy of the project, so that the build does not overwrite site/."""
    directory = tmp_path_factory.mktemp("project")
    shutil.copy(ROOT / "zensical.toml", directory)
    for name in SITE_SOURCES:
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    return directory


@pytest.fixture(scope="module")
def build_output(project_directory):
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    process = subprocess.run(command, cwd=project_directory, capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def api_pages(project_directory, build_output):
    """The HTML of each module's page."""
    api_directory = project_directory / "site" / "reference" / "api"
    return {module: (api_directory / name / "index.html").read_text("utf-8") for module, name in PAGE_NAMES.items()}


def list_public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    names = [name for name in dir(module) if not name.startswith("_")]
    return [name for name in names if getattr(getattr(module, name), "__module__", None) == module.__name__]


def get_section_text(html, path):
    """Return the text from the heading with this id to the next heading."""
    section = re.search(rf'<h\d id="{re.escape(path)}".*?(?=<h\d|</article)', html, re.DOTALL)
    assert section, f"The page has no heading for {path}"
    return re.sub(r"<[^>]+>", "", section[0])


def test_docstrings_parse_without_warnings(build_output):
    """Zensical's --strict does not fail on these warnings, such as a documented parameter that does not exist."""
    assert [line for line in build_output.splitlines() if "griffe:" in line] == []


def test_navigation_lists_every_page():
    listed_pages = set(re.findall(r'"([^"]+\.md)"', (ROOT / "zensical.toml").read_text("utf-8")))
    assert listed_pages == {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")}


@pytest.mark.parametrize("module_name", PAGE_NAMES)
def test_every_public_name_has_a_heading(api_pages, module_name):
    heading_ids = set(re.findall(r'<h\d id="([^"]+)"', api_pages[module_name]))
    paths = {f"{module_name}.{name}" for name in list_public_names(importlib.import_module(module_name))}
    assert paths
    assert paths - heading_ids - PAGE_NAMES.keys() == set()


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        pytest.param("Router.approver", "timeout: float = 60", id="inherited method"),
        pytest.param("Router.on", "agent: str |", id="filters"),
        pytest.param("Router.tool", "idempotent: bool", id="tool options"),
        pytest.param("Router.attach", "max_queue_bytes: int = 33554432", id="constant default"),
        pytest.param("Escalate", "timeout: float = 900", id="attrs constructor"),
    ],
)
def test_signatures_show_parameters_and_defaults(api_pages, path, expected_text):
    assert expected_text in get_section_text(api_pages["session_router"], f"session_router.{path}")


@pytest.mark.parametrize(
    ("module_name", "member_name"),
    [("session_router", "own_stream_status_count"), ("session_router.testing", "serialize_object")],
)
def test_internal_members_are_omitted(api_pages, module_name, member_name):
    assert member_name not in api_pages[module_name]
