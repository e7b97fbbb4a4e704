"""Loads the models in `programs/*.toml`.

A table's key names commands: `"gh pr|issue view, gh status"` is three of them. A command may be in several tables,
and is then allowed if it fits one. A subcommand inherits the options of the first table of its parent.
"""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Literal

import msgspec
from attrs import Factory, define

type OptionRole = Literal["flags", "values", "trailing", "reads", "writes", "directory", "unsafe"]
type OperandKind = Literal[
    "subcommand", "text", "list", "read", "search", "write", "copy", "edit", "move", "remove", "variables",
    "project", "task", "tasks", "arguments", "script", "command", "wrapper",
]  # fmt: skip

_OPTION_ROLES: tuple[OptionRole, ...] = ("flags", "values", "trailing", "reads", "writes", "directory", "unsafe")


class Model(msgspec.Struct, forbid_unknown_fields=True):
    """The routine uses of one command. Options are listed in one string, separated by spaces."""

    operands: OperandKind = "project"
    """What the operands are.

    - `subcommand`: The command does nothing routine without one.
    - `text`: Data that is never opened. No option is unsafe.
    - `list`, `read`, `write`: Paths that are listed, read or written.
    - `search`, `edit`: A pattern or a script, then paths that are read, or changed in place.
    - `variables`: Names of variables, or assignments.
    - `copy`: Paths that are read, then one that is written.
    - `move`, `remove`: Paths that are renamed or deleted.
    - `project`: Arguments of a development tool. They and the working directory must be in the workspace.
    - `task`, `tasks`, `script`: As `project`, and the name of the first operand, or of each, must be a routine one.
    - `arguments`: As `task`, and a later operand may be another task, so it must not be named like a risky one.
    - `command`: A development tool's command line, which needs a model of its own.
    - `wrapper`: A command that the shell parser has extracted, and that needs a rule of its own.
    """
    flags: str = ""
    """Options with no value. Only listed options may precede a subcommand, a task or a command."""
    values: str = ""
    """Options whose value is data."""
    trailing: str = ""
    """Options whose value is data for the task's own program, so they must follow the task."""
    reads: str = ""
    """Options whose value is a path that is read."""
    writes: str = ""
    """Options whose value is a path that is written."""
    directory: str = ""
    """Options that change the working directory."""
    unsafe: str = ""
    """Options that run a program, publish, destroy work or print secrets. Their abbreviations are refused too."""
    require: str = ""
    """Options of which at least one must be present."""
    expect: dict[str, str] = {}
    """For an option in `values`, a regular expression that its value must match. A missing value is empty."""
    skip: int = 0
    """The number of operands before the task."""
    strict: bool = False
    """Whether options that are not listed are refused."""
    single_dash: bool = False
    """Whether `-name` is one option, and the same as `--name`."""
    leading: bool = False
    """Whether options end at the first operand, as for an interpreter, which passes later ones to its script."""
    wildcards: bool = False
    """Whether an operand may be `*`. It can expand to an option, so no option may run a program or write a file."""
    inherit: bool = True
    """Whether subcommands inherit these options."""
    pattern: str | None = None
    """A regular expression that the operands, joined by spaces, must match."""
    reject: str = ""
    """A regular expression that no argument may contain."""
    ignore: str = ""
    """A regular expression for arguments that look like absolute paths and are not."""
    check: bool = False
    """Whether `shell.programs` must also find no unsafe argument, as in a `sed` script."""
    toolchain: str = ""
    """For `command`: the file that must define the launched program, if the launcher can download it."""
    advice: str = ""
    """What the model may do instead, if the command is refused."""


@define
class Form:
    """A model with its options indexed, the inherited ones included."""

    model: Model
    roles: Mapping[str, OptionRole]
    expected_values: Mapping[str, str]
    guarded_options: str
    """The options whose abbreviations are refused, each after a space."""
    accepts_any_option: bool


@define
class ProgramNode:
    """A program or a subcommand."""

    name: str
    toolchain: str
    forms: list[Form] = Factory(list)
    children: dict[str, ProgramNode] = Factory(dict)


@cache
def load_programs() -> Mapping[str, ProgramNode]:
    """Return each modelled program by name."""
    entries = []
    for file in sorted((files(__package__) / "programs").iterdir(), key=lambda file: file.name):
        toolchain = file.name.removesuffix(".toml")
        for key, tables in tomllib.loads(file.read_text(encoding="utf-8")).items():
            models = msgspec.convert(tables if isinstance(tables, list) else [tables], list[Model])
            for command, model in product(key.split(", "), models):
                for names in product(*(word.split("|") for word in command.split())):
                    entries.append((names, model, toolchain))
    root = ProgramNode("", "")
    # A parent must be added before the subcommands that inherit its options, wherever its table is.
    for names, model, toolchain in sorted(entries, key=lambda entry: len(entry[0])):
        _add_model(root, names, model, toolchain)
    return root.children


def normalize_option(name: str, model: Model) -> str:
    return re.sub("^--", "-", name) if model.single_dash else name


def _add_model(node: ProgramNode, names: tuple[str, ...], model: Model, toolchain: str) -> None:
    parent = None
    for name in names:
        if node.forms:
            parent = node.forms[0] if node.forms[0].model.inherit else None
        if name not in node.children:
            node.children[name] = ProgramNode(f"{node.name} {name}".lstrip(), toolchain)
        node = node.children[name]
    own_roles: dict[str, OptionRole] = dict.fromkeys(model.require.split(), "flags")
    own_roles |= {option: role for role in _OPTION_ROLES for option in getattr(model, role).split()}
    roles = {**parent.roles, **own_roles} if parent else own_roles
    expected_values = {**parent.expected_values, **model.expect} if parent else model.expect
    guarded_options = "".join(
        f" {option}" for option, role in roles.items() if role not in ("flags", "values", "trailing")
    )
    has_conditions = model.strict or model.check or model.require or model.reject or model.pattern is not None
    accepts_any_option = not (has_conditions or guarded_options or expected_values)
    node.forms.append(Form(model, roles, expected_values, guarded_options, accepts_any_option))
