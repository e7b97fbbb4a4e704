"""Parses and validates a tool's input."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from .compiler import Compiler, KeyForm
from .defaults import JsonDumper, remove_nondeterministic_values
from .fields import read_parameter
from .schemas import convert_integral_floats, find_mismatch, iter_subschemas

_NESTED_PATHS_PATTERN = re.compile(r"(?: - at `\$[^`]*`){2,}$")


class InputParser:
    """Raises TypeError, naming the parameter, if its type has no schema or a constraint cannot be enforced."""

    def __init__(self, parameters: Sequence[tuple[inspect.Parameter, Any]], *, key_form: KeyForm | None = None) -> None:
        compiler = Compiler(key_form=key_form)
        self.fields = []
        hints = []
        for parameter, hint in parameters:
            try:
                self.fields.append(read_parameter(parameter, hint))
                hints.append(compiler.compile_hint(self.fields[-1].hint))
                compiler.generate_schema(hints[-1])
            except Exception as error:  # pydantic and the user's annotations raise many types
                raise TypeError(f"`{parameter.name}`: {error}") from error
        convert_fields, schema = compiler.compile_fields(self.fields, hints)
        self._convert_fields: Callable[[Any], dict[str, Any]] = convert_fields
        self._definitions = compiler.definitions
        self._dumper = JsonDumper()
        self.schema = schema | {"$defs": self._definitions} if self._definitions else schema
        for subschema in iter_subschemas(self.schema):
            if "default" in subschema and find_mismatch(subschema["default"], subschema, self._definitions):
                del subschema["default"]  # as for `count: int = None`

    def parse_arguments(self, input: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by parameter name, including defaults. Raises ValueError for invalid input."""
        try:
            return self._convert_input(input)
        except msgspec.ValidationError as error:
            raise ValueError(_NESTED_PATHS_PATTERN.sub(_join_paths, str(error))) from None
        except RecursionError:
            raise ValueError("The input is nested too deeply") from None

    def fill_defaults(self, input: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as JSON, without defaults that vary between calls or are not serializable."""
        arguments = self.parse_arguments(input)
        filled = self._dumper.dump_fields(self.fields, arguments, input)
        if filled == input:
            return filled
        repeated = self._dumper.dump_fields(self.fields, self.parse_arguments(input), input)
        deterministic: dict[str, Any] = remove_nondeterministic_values(filled, repeated, input)
        return deterministic

    def _convert_input(self, input: dict[str, Any]) -> dict[str, Any]:
        # Each attempt gets a copy, because a validator or the tool may modify a value of type Any in place.
        try:
            return self._convert_fields(msgspec.to_builtins(input))
        except msgspec.ValidationError as error:
            if "got `float`" not in str(error):
                raise
        return self._convert_fields(convert_integral_floats(input, [self.schema], self._definitions))


def _join_paths(match: re.Match[str]) -> str:
    """Each adapter reports a path relative to itself, innermost first."""
    return f" - at `${''.join(reversed(re.findall(r'`\$([^`]*)`', match[0])))}`"
