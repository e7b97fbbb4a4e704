"""The tool with which the primary agent submits a router's typed output."""

import inspect
from typing import Any, cast

from attrs import evolve

from .._core.calls import Call
from .._core.outcomes import AnyOutcome, Done, Outcome
from .._core.output_tracker import OUTPUT_TOOL_NAME, build_unsatisfied, find_output, has_output_tool
from ..errors import ToolError, WiringError
from .context import Context
from .tools.tool import Tool

_DESCRIPTION = (
    "Submit the final result of your work. The application reads only this, so call it before you end each turn, "
    "after the user's latest message. A later call replaces an earlier one. Subagents must not call it."
)


class OutputTool(Tool):
    """Its input is the output itself if that is a record, and `{"output": ...}` otherwise: an input is an object."""

    def __init__(self, output_type: object) -> None:
        async def submit_output(output: object, ctx: Context) -> str:
            if not ctx.thread.is_primary:
                raise ToolError("Only the primary agent submits the output. Put your result in your reply.")
            return "The output was accepted. End your turn."

        submit_output.__annotations__["output"] = output_type
        try:
            super().__init__(submit_output, {"name": OUTPUT_TOOL_NAME, "description": _DESCRIPTION, "idempotent": True})
            self._is_record = _find_record_schema(super()._build_schema()) is not None
        except (WiringError, KeyError) as error:  # KeyError: the type is one that tools get injected
            raise WiringError(
                f"output_type={inspect.formatannotation(output_type)} has no JSON schema. Use JSON's types, Literal, "
                "enums, dataclasses, attrs classes, TypedDicts, pydantic models or a union of them. "
                f"The cause: {error.__cause__ or error}"
            ) from error

    def _build_schema(self) -> dict[str, Any]:
        schema = super()._build_schema()
        return _find_record_schema(schema) or schema

    def parse_arguments(self, call: Call) -> dict[str, Any]:
        try:
            return super().parse_arguments(self._wrap_input(call))
        except ToolError as error:
            raise self._unwrap_error(error) from None

    def fill_defaults(self, call: Call) -> Call:
        try:
            filled_call = super().fill_defaults(self._wrap_input(call))
        except ToolError as error:
            raise self._unwrap_error(error) from None
        return evolve(call, input=filled_call.input["output"]) if self._is_record else filled_call

    def parse_output(self, input: dict[str, Any]) -> object:
        """Return the typed output for the `input` of a call. Raises ToolError, or what a validator raises."""
        return self.parse_arguments(Call(id="", name=self.name, input=input))["output"]

    def check_agent(self, agent: dict[str, Any]) -> None:
        if not has_output_tool(agent):
            raise WiringError(
                f"The router has an output_type, but the session's agent has no {self.name} tool. Create the session "
                "with router.start_session(), or add router.tool_definitions() to the agent's tools."
            )

    def _wrap_input(self, call: Call) -> Call:
        return evolve(call, input={"output": call.input}) if self._is_record else call

    def _unwrap_error(self, error: ToolError) -> ToolError:
        return ToolError(str(error).replace("`$.output", "`$")) if self._is_record else error


def restore_output(outcome: Outcome, tool: OutputTool | None) -> AnyOutcome:
    """Return a stored `outcome` with its typed output. Another release, with another type, may have stored it."""
    if tool is None or not isinstance(outcome, Done):
        return cast("AnyOutcome", outcome)
    inputs = [] if outcome._output_input is None else [outcome._output_input]
    if output := find_output(inputs, tool.parse_output):
        return evolve(outcome, output=output.value)
    return build_unsatisfied(outcome, "The replica that routes the session has another output_type, or none.")


def _find_record_schema(input_schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return the schema of the `output` property with the definitions that it needs, if it describes a record."""
    definitions = dict(input_schema.get("$defs", {}))
    schema: dict[str, Any] = dict(input_schema["properties"]["output"])
    if reference := schema.pop("$ref", None):
        name = reference.removeprefix("#/$defs/")
        schema = definitions[name] | schema
        if repr(reference) not in repr(definitions):  # otherwise the type is recursive
            del definitions[name]
    if schema.get("type") != "object" or "properties" not in schema:
        return None
    return schema | ({"$defs": definitions} if definitions else {})
