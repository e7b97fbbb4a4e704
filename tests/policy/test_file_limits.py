"""Limits on the size, nesting depth and `extends` chain of policy files."""

import tomllib
from unittest import mock

import pytest

from session_handlers import Policy, PolicyError


def write_chain(directory, file_count, reference_count):
    for index in range(file_count):
        (directory / f"{index}.toml").write_text(f"extends = {[f'{index + 1}.toml'] * reference_count}")
    (directory / f"{file_count}.toml").write_text('deny = ["Bash(sudo *)"]')
    return directory / "0.toml"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("allow = " + "[" * 5000 + "]" * 5000, id="nested arrays"),
        pytest.param("allow = " + "{a=" * 5000 + "1" + "}" * 5000, id="nested tables"),
        pytest.param("a." * 5000 + "a = 1", id="dotted key"),
        pytest.param("escalation_timeout = " + "9" * 5000, id="decimal integer"),
        pytest.param("escalation_timeout = 0x" + "f" * 5000, id="hexadecimal integer"),
        pytest.param('otherwise = "deny" #' + " " * 2**20, id="file size"),
    ],
)
def test_oversized_file_raises_policy_error(tmp_path, text):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(PolicyError, match=r"policy\.toml"):
        Policy.load(tmp_path / "policy.toml")


def test_long_extends_chain_raises_policy_error(tmp_path):
    with pytest.raises(PolicyError, match="64 in a chain"):
        Policy.load(write_chain(tmp_path, file_count=100, reference_count=1))


def test_each_file_is_parsed_once(tmp_path):
    with mock.patch("tomllib.loads", wraps=tomllib.loads) as loads:
        policy = Policy.load(write_chain(tmp_path, file_count=8, reference_count=2))
    assert loads.call_count == 9
    assert len(policy.rules["deny"]) == 1
