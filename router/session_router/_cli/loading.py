"""Loads the user's router, policy or script."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from session_handlers import Policy

from .. import Router
from .._handler_api.signature_checks import is_async
lazy from ..testing import Script


def load_policy(files: Sequence[Path], workdir: str | None = None) -> Policy:
    """Load one TOML file, or Claude Code's settings files."""
    if all(file.suffix.lower() == ".json" for file in files):
        return Policy.from_claude_settings(files, workdir=workdir)
    if len(files) > 1:
        raise click.UsageError("Only Claude Code's .json settings can be merged. Use `extends` in a TOML file.")
    if workdir is not None:
        raise click.UsageError("--workdir applies to Claude Code's .json settings. Set `workdir` in the TOML file.")
    return Policy.load(files[0])


def load_router(router_name: str | None, policy_file: Path | None, workdir: str | None = None) -> Router:
    if not (router_name or policy_file):
        raise click.UsageError("Pass a router, as in app:router, or --policy policy.toml.")
    router = Router()
    if policy_file:
        router.include(load_policy([policy_file], workdir))
    if router_name:
        value = import_object(router_name)
        if not isinstance(value, Router):
            raise click.ClickException(f"{router_name} is a {type(value).__name__}, not a Router.")
        router.include(value)
    return router


def load_script(name: str) -> Script:
    value = import_object(name)
    if not callable(value):
        raise click.ClickException(f"{name} is a {type(value).__name__}, not an async function.")
    if not is_async(value):
        raise click.ClickException(f"{name} is not an async function. Write it with `async def`.")
    return value


def import_object(name: str) -> object:
    """Import the object that `package.module:attribute` or `path/file.py:attribute` names."""
    module_name, _, attribute = name.rpartition(":")
    directory = Path()
    if module_name.endswith(".py"):
        directory = Path(module_name).parent
        module_name = Path(module_name).stem
    if not (module_name and attribute) or module_name.startswith("."):
        raise click.UsageError(f"Write {name!r} as MODULE:NAME, as in app:router.")
    sys.path.insert(0, os.fspath(directory.resolve()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise click.ClickException(f"Cannot load {name}: {error}.") from None
    if not hasattr(module, attribute):
        raise click.ClickException(f"Cannot load {name}: {module_name} has no {attribute!r}.")
    return getattr(module, attribute)
