"""Every public name has a docstring, and so has every public method and property of a public class."""

import ast
import functools
import importlib
import inspect
import itertools
from pathlib import Path

import pytest

PACKAGES = ["session_router", "session_router.events", "session_router.testing", "session_handlers"]
METHOD_DESCRIPTORS = (property, functools.cached_property, classmethod, staticmethod)


def iter_documented_values(package):
    """Constants and type aliases cannot carry a docstring. Editors show the string that follows the assignment."""
    for file in Path(package.__file__).parent.rglob("*.py"):
        for statement, next_statement in itertools.pairwise(ast.parse(file.read_bytes()).body):
            match statement, next_statement:
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str())):
                    yield name
                case ast.TypeAlias(ast.Name(name)), ast.Expr(ast.Constant(str())):
                    yield name


def iter_undocumented_names(package):
    documented_values = set(iter_documented_values(package))
    for name in package.__all__:
        value = getattr(package, name)
        supports_docstring = inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)
        if not (value.__doc__ if supports_docstring else name in documented_values):
            yield name
        if inspect.isclass(value):
            for member, definition in inspect.getmembers_static(value):
                is_method = inspect.isfunction(definition) or isinstance(definition, METHOD_DESCRIPTORS)
                if is_method and not member.startswith("_") and not inspect.getdoc(getattr(value, member)):
                    yield f"{name}.{member}"


@pytest.mark.parametrize("package", PACKAGES)
def test_public_names_have_docstrings(package):
    assert list(iter_undocumented_names(importlib.import_module(package))) == []
