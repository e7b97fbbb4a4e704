"""Selects the kind of `Tool` for an argument of `router.tool`."""

import sys
from typing import Any, Protocol

from ...errors import WiringError
from .tool import Tool, ToolOptions
lazy from .schema_tool import SchemaTool
lazy from .sdk_tool import SdkTool


class RunnableTool(Protocol):
    """A tool object of the official SDK."""

    def to_dict(self) -> Any: ...

    def call(self, input: object) -> Any: ...


def create_tool(source: Any, options: ToolOptions) -> Tool:
    if "anthropic" in sys.modules and not isinstance(source, type) and hasattr(source, "to_dict"):
        if hasattr(source, "toolset_name"):
            raise WiringError(
                f"{type(source).__name__} is a toolset, whose calls only the SDK's tool_runner can answer. "
                "Register a function for each action instead."
            )
        if hasattr(source, "call"):
            return SdkTool(source, options)
    return SchemaTool(source, options) if "input_schema" in options else Tool(source, options)
