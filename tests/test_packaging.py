"""The built distribution. Dependencies are symlinked from this environment, so no test needs a registry."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE_OPTIONS = ["--no-index", "--no-build-isolation"]


def run_command(*command, cwd=None, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def resolve_distributions(requirements, extras=()):
    """Return the names of the distributions that `requirements` install, transitively."""
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            names |= {
                canonicalize_name(requirement.name),
                *resolve_distributions(metadata.requires(requirement.name) or (), requirement.extras),
            }
    return names


def link_distributions(requirements, directory):
    directory.mkdir(exist_ok=True)
    for distribution in map(metadata.distribution, resolve_distributions(requirements)):
        for top_level_name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (directory / top_level_name).symlink_to(distribution.locate_file(top_level_name))
    return directory


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(*PIP, "wheel", *OFFLINE_OPTIONS, "--no-deps", "--wheel-dir", directory, ROOT)
    (wheel_path,) = directory.iterdir()
    return wheel_path


@pytest.fixture
def git_url(tmp_path):
    """The URL of a repository with a snapshot of the working tree, including uncommitted changes."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    repository = tmp_path / "repository.git"
    run_command("git", "init", "--bare", repository)
    git = ["git", f"--git-dir={repository}", "--work-tree=.", "-c", "user.name=Test", "-c", "user.email=t@test.invalid"]
    run_command(*git, "add", ".", cwd=ROOT)
    run_command(*git, "commit", "--message", "Snapshot", cwd=ROOT)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_base_install_runs_demo_without_importing_app_modules(source, request, tmp_path):
    prefix = tmp_path / "venv"
    app = tmp_path / "app"
    venv.create(prefix, symlinks=True)
    link_distributions(PROJECT["dependencies"], Path(sysconfig.get_path("purelib", "venv", {"base": prefix})))
    backend = link_distributions(PYPROJECT["build-system"]["requires"], tmp_path / "backend")
    install = [*PIP, "--python", prefix / "bin/python", "install", *OFFLINE_OPTIONS]
    run_command(*install, request.getfixturevalue(source), PYTHONPATH=backend)

    (app / "handlers").mkdir(parents=True)
    for module in ("router.py", "handlers/__init__.py"):
        (app / module).write_text(f"raise SystemExit('{module} of the app was imported')")

    # With the app first on the path, as it is under `python -m` or a web server.
    run_command(prefix / "bin/python", "-c", "import session_handlers", cwd=app)
    output = run_command(prefix / "bin/session-router", "demo", cwd=app, PYTHONPATH=app)
    assert "Outcome Done" in " ".join(output.split())


def test_wheel_contains_only_two_typed_packages(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.split("/")[0] for name in files} == {"session_router", "session_handlers"}
    assert {"session_router/py.typed", "session_handlers/py.typed"} <= files


def test_all_extra_includes_every_runtime_extra():
    extras = PROJECT["optional-dependencies"]
    (all_requirement,) = map(Requirement, extras["all"])
    assert (all_requirement.name, all_requirement.extras) == (PROJECT["name"], extras.keys() - {"all", "dev"})


def test_all_extra_covers_every_import():
    imported = set()
    for package in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module.partition(".")[0])

    installed = resolve_distributions(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["all"])
    distributions_by_module = metadata.packages_distributions()
    provided = {
        module
        for module in distributions_by_module
        if installed.intersection(map(canonicalize_name, distributions_by_module[module]))
    }
    # These are loaded only if the application already uses them: pytest loads the plugin, and tools bring the rest.
    application_modules = {"pytest", "annotated_types", "anthropic", "httpx2", "pydantic"}
    assert imported - provided - sys.stdlib_module_names <= {"session_router", "session_handlers", *application_modules}
