"""A tool whose input is described by a JSON Schema instead of by its signature."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..._core.calls import Call
from ..signature_checks import get_bound_keywords
from .inputs.parser import InputParser
from .tool import Tool, ToolOptions
lazy from .inputs.json_schema import SchemaValidator


class SchemaTool(Tool):
    """Checks input against the schema, then against the annotations of the function's named parameters."""

    def __init__(self, function: Callable[..., object], options: ToolOptions) -> None:
        self._accepts_extra_fields = False
        self._fills_schema_defaults = True
        super().__init__(function, options)
        self._check_signature()

    def fill_defaults(self, call: Call) -> Call:
        return self._replace_input(call, lambda input: self._apply_parser(self._parser.fill_defaults, input))

    def _parse_with(self, parser: InputParser, input: dict[str, Any]) -> dict[str, Any]:
        return self._apply_parser(parser.parse_arguments, input)

    def _apply_parser(self, parse: Callable[[dict[str, Any]], dict[str, Any]], input: dict[str, Any]) -> dict[str, Any]:
        """Apply `parse` to the fields that have a named parameter. The others stay JSON."""
        input = self._validator.validate_input(input, fill_defaults=self._fills_schema_defaults)
        names = {field.json_name for field in self._parser.fields}
        extra_fields = {name: value for name, value in input.items() if name not in names}
        for name in extra_fields:
            if not self._accepts_extra_fields or name in self._reserved_names:
                raise ValueError(f"Object contains unknown field `{name}`")
        return extra_fields | parse({name: value for name, value in input.items() if name in names})

    def _build_schema(self) -> dict[str, Any]:
        schema = copy.deepcopy(self._validator.schema)
        for name, description in self._split_docstring()[1].items():
            if isinstance(property_schema := schema.get("properties", {}).get(name), dict):
                property_schema.setdefault("description", description)
        return schema

    def _list_input_names(self) -> list[str]:
        aliases = {field.json_name for field in self._parser.fields}
        return super()._list_input_names() + [name for name in self._validator.property_names if name not in aliases]

    def _is_input_parameter(self, parameter: inspect.Parameter) -> bool:
        self._accepts_extra_fields |= parameter.kind is parameter.VAR_KEYWORD
        return parameter.kind is not parameter.VAR_KEYWORD

    def _read_parameter(self, parameter: inspect.Parameter) -> tuple[Any, list[Any]]:
        is_annotated = parameter.annotation is not parameter.empty
        return super()._read_parameter(parameter if is_annotated else parameter.replace(annotation=Any))

    @functools.cached_property
    def _reserved_names(self) -> set[str]:
        """The keywords through which an extra field would replace another argument."""
        return {*self._injected, *get_bound_keywords(self.function), *(field.name for field in self._parser.fields)}

    @functools.cached_property
    def _validator(self) -> SchemaValidator:
        try:
            return self._create_validator()
        except (TypeError, ValueError, RecursionError) as error:
            raise self._create_wiring_error(
                f"has an input schema that cannot be enforced: {error}. Pass a corrected one as input_schema=."
            ) from None

    def _create_validator(self) -> SchemaValidator:
        return SchemaValidator(self._options["input_schema"], is_only_check=True)

    def _check_signature(self) -> None:
        names = {field.json_name for field in self._parser.fields}
        for name in self._validator.property_names:
            if name not in names and name in self._reserved_names:
                raise self._create_wiring_error(f"has a parameter `{name}` that hides a property. Rename it.")
            if name not in names and not self._accepts_extra_fields:
                raise self._create_wiring_error(f"has no parameter for the property `{name}`. Add it, or `**input`.")
        for field in self._parser.fields:
            if field.is_required and field.json_name not in self._validator.guaranteed_names:
                raise self._create_wiring_error(
                    f"requires `{field.name}`, but its input schema does not. Add it to `required`, or add a default."
                )
