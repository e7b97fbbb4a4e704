"""A simulated Managed Agents server, to test handlers with no key and no network."""

# Imports are lazy: pytest loads the plugin in every project, and most tests use none of these names.
lazy from ._replay.recorded_calls import RecordedCall, read_recorded_calls
lazy from ._replay.replayer import ReplayDecision, Replayer
lazy from ._scripts.agent import Agent, Run, Script, Subagent
lazy from ._scripts.model import Prompt, Says
lazy from ._scripts.tool_uses import Result, ToolUse
lazy from ._server.endpoints import ENVIRONMENT_KEY
lazy from ._server.faults import Fault, Faults
lazy from ._server.messages import Messages
lazy from ._simulator import Simulator
lazy from ._state.protocol import Request
lazy from ._state.quirks import Quirks
lazy from ._state.session import SimSession
lazy from ._state.streams import Stream
lazy from ._state.threads import SimCall, SimThread

__all__ = [
    "ENVIRONMENT_KEY",
    "Agent",
    "Fault",
    "Faults",
    "Messages",
    "Prompt",
    "Quirks",
    "RecordedCall",
    "ReplayDecision",
    "Replayer",
    "Request",
    "Result",
    "Run",
    "Says",
    "Script",
    "SimCall",
    "SimSession",
    "SimThread",
    "Simulator",
    "Stream",
    "Subagent",
    "ToolUse",
    "read_recorded_calls",
]
