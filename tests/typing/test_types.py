"""The usage files pass both checkers, which also shows that each line that they mark as wrong is flagged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

USAGE_FILES = [Path(__file__).with_name(name) for name in ("api.py", "typed_output.py")]


def run_type_checker(*command):
    result = subprocess.run(
        [sys.executable, "-m", *command], capture_output=True, text=True, cwd=USAGE_FILES[0].parents[2]
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_api_usage_passes_mypy():
    run_type_checker("mypy", "--strict", "--follow-imports=silent", *USAGE_FILES)


def test_api_usage_passes_pyright(tmp_path):
    for path in USAGE_FILES:
        (tmp_path / path.name).write_text(path.read_text())
    settings = {"typeCheckingMode": "strict", "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    # With JSON output, the launcher does not ask PyPI for a newer version.
    run_type_checker("pyright", "--outputjson", "--project", tmp_path, "--pythonpath", sys.executable)
