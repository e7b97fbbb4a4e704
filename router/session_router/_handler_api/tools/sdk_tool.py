"""Adapts the official SDK's runnable tools: function, context manager, MCP and memory tools."""

import atexit
import contextlib
import inspect
import typing
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Annotated, Any

lazy import pydantic
lazy from anthropic.types.beta import BetaMemoryTool20250818Command

from ..._core.calls import Call
from ...errors import WiringError
from ..context import Context
from ..signature_checks import is_async
from .inputs.schemas import iter_subschemas
from .schema_tool import SchemaTool
from .sdk_errors import ContentToolError, call_async, call_sync, convert_tool_error
from .tool import ToolOptions
lazy from .inputs.json_schema import SchemaValidator

_DEFINITION_FIELDS = ("name", "description", "input_schema")
# pydantic publishes these formats, but accepts more than they allow, such as a time without an offset.
_PYDANTIC_FORMATS = frozenset({"date-time", "duration", "email", "time", "uri", "uuid"})
_MEMORY_DESCRIPTION = "Read and edit the files in /memories, a directory that persists between conversations."


class SdkTool(SchemaTool):
    """Validates input like any other tool, then passes it to the object's own `call`."""

    def __init__(self, source: Any, options: ToolOptions) -> None:
        definition = dict(source.to_dict())
        self._source = source
        self._is_schema_replaced = "input_schema" in options
        self._is_builtin = definition.get("type", "custom") != "custom"
        self._messages_fields = {name: value for name, value in definition.items() if name not in _DEFINITION_FIELDS}
        if definition.get("type") == "memory_20250818":
            definition |= {"description": _MEMORY_DESCRIPTION, "input_schema": _build_memory_schema()}
        # The Messages API fixes the name, description and schema of a built-in tool.
        if self._is_builtin and options.keys() & set(_DEFINITION_FIELDS):
            self._is_builtin = False
            del self._messages_fields["type"]
        defaults: Any = {name: definition.get(name) for name in _DEFINITION_FIELDS}
        defaults["description"] = (defaults["description"] or "").strip() or options.get("name") or defaults["name"]
        self._label = repr(defaults["name"])
        function = getattr(source, "func", _accept_any_input)
        self.context_factory = _find_context_factory(function)
        # An MCP server reports any exception as an error result, and the SDK's bash tool any non-zero exit status.
        self._may_fail_after_effect = (self.context_factory or function).__module__.startswith("anthropic.")
        super().__init__(function, defaults | options)
        self.is_async = is_async(source.call)
        self._fills_schema_defaults = not self._parser.fields  # otherwise the function's own defaults apply
        # The SDK enters a sync context manager once, at decoration, so it must stay open for every later session.
        if isinstance(manager := getattr(source, "_context_manager", None), contextlib.AbstractContextManager):
            atexit.register(manager.__exit__, None, None, None)

    def build_definition(self) -> dict[str, Any]:
        definition = super().build_definition()
        if examples := self._messages_fields.get("input_examples"):
            definition["input_schema"].setdefault("examples", list(examples))
        return definition

    def build_messages_definition(self) -> dict[str, Any]:
        if self._is_builtin:
            return {"name": self.name} | self._messages_fields
        return super().build_messages_definition() | {"input_schema": self._build_schema()} | self._messages_fields

    def check_session_support(self) -> None:
        if "direct" not in self._messages_fields.get("allowed_callers", ["direct"]):
            raise self._create_wiring_error("has allowed_callers= without 'direct', which a session cannot enforce.")

    def bind_arguments(self, arguments: dict[str, Any], call: Call, ctx: Context) -> Callable[[], Any]:
        input = self._validator.normalize_input(call.input, fill_defaults=self._fills_schema_defaults)
        function = partial(self._source.call, input)
        return partial(self._await_function, function) if self.is_async else partial(self._call_function, function)

    def describe_failure(self, error: Exception) -> str:
        text = super().describe_failure(error)
        if self._may_fail_after_effect and not self.idempotent:  # as when the MCP connection drops
            text += " Its outcome is unknown: it may have had its effect. Check before retrying."
        return text

    async def call_entered(self, function: Callable[..., Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """Call the function that `context_factory` yielded."""
        return await self._await_function(partial(function, **arguments))

    async def _await_function(self, function: Callable[[], Awaitable[Any]]) -> Any:
        with self._classify_errors():
            return await call_async(function)

    def _call_function(self, function: Callable[[], Any]) -> Any:
        with self._classify_errors():
            return call_sync(function)

    @contextlib.contextmanager
    def _classify_errors(self) -> Iterator[None]:
        """Wrap an error in a group if the tool may have had an effect: its text is sent, but no key is released."""
        try:
            yield
        except Exception as error:
            tool_error = convert_tool_error(error)
            if type(error).__name__ == "UnsupportedMCPValueError":
                tool_error = ContentToolError(f"The tool ran, but its result cannot be delivered. {error}")
            if tool_error is None or not self._may_fail_after_effect:
                raise
            raise ExceptionGroup("The tool failed, and may have had an effect.", [tool_error]) from None

    def _read_parameter(self, parameter: inspect.Parameter) -> tuple[Any, list[Any]]:
        hint, members = super()._read_parameter(parameter)
        # This marker changes no schema. It selects pydantic's validation, which `call` repeats.
        return Annotated[hint, pydantic.GetPydanticSchema()], members

    def _create_validator(self) -> SchemaValidator:
        return SchemaValidator(
            self._options["input_schema"],
            is_only_check=self._is_schema_replaced,
            delegated_formats=_PYDANTIC_FORMATS & _list_formats(self._parser.schema),
        )

    def _check_signature(self) -> None:
        """Check only the schema. The SDK accepts a function that differs from it, and rejects the affected calls."""
        _ = self._validator

    def _create_wiring_error(self, reason: str) -> WiringError:
        return WiringError(f"The tool {self._label} {reason}")


def _accept_any_input(**input: object) -> None:
    """The signature of a tool object that has no function."""


def _list_formats(schema: dict[str, Any]) -> set[str]:
    return {subschema["format"] for subschema in iter_subschemas(schema) if "format" in subschema}


def _find_context_factory(function: Callable[..., object]) -> Callable[[], Any] | None:
    """Return the `@asynccontextmanager` function behind an SDK tool, which the SDK keeps only in a closure.

    The SDK would enter it in the task of the first call. That task ends with the call, which breaks a task group.
    """
    if not (inspect.isfunction(function) and function.__module__.startswith("anthropic.")):
        return None
    enter = inspect.getclosurevars(function).nonlocals.get("_entered")
    return enter and inspect.getclosurevars(enter).nonlocals["fn"]


def _build_memory_schema() -> dict[str, Any]:
    """Return one object schema for the memory commands, because a session has no built-in memory tool."""
    union = typing.get_args(BetaMemoryTool20250818Command)[0]
    commands = [command.model_json_schema() for command in typing.get_args(union)]
    properties = {name: schema for command in commands for name, schema in command["properties"].items()}
    properties["command"] = {"enum": [command["properties"]["command"]["const"] for command in commands]}
    variants = [
        {"properties": {"command": command["properties"]["command"]}, "required": command["required"]}
        for command in commands
    ]
    return {"properties": properties, "required": ["command"], "dependentSchemas": {"command": {"anyOf": variants}}}
