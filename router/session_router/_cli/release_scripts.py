"""The simulator scripts that `demo` and `simulate` share."""

from typing import Any

from ..testing import Agent, Subagent

ALWAYS_ASK_TOOLSET: dict[str, Any] = {
    "type": "agent_toolset_20260401",
    "default_config": {"permission_policy": {"type": "always_ask"}},
}
"""The built-in tools, all requiring approval, so that any approver or policy can be enforced."""


async def spawn_release_subagents(
    coordinator: Agent, *, test_seconds: float = 0, cleanup_delay_seconds: float = 0
) -> list[Subagent]:
    """Start `tester`, which requests a safe shell command, and `cleaner`, which requests a destructive one."""

    async def run_tests(agent: Agent) -> str:
        await agent.spend(4)
        result = await agent.call("bash", {"command": "pytest"}, permission="ask", output="128 passed")
        await agent.think(test_seconds)
        return f"Tests: {result.text}." if result.allowed else "Tests: not run."

    async def remove_old_builds(agent: Agent) -> str:
        await agent.spend(2)
        await agent.think(cleanup_delay_seconds)
        result = await agent.call("bash", {"command": "rm -rf /builds"}, permission="ask")
        return "Old builds: removed." if result.allowed else "Old builds: kept."

    return [
        await coordinator.spawn("tester", run_tests, "Run the tests."),
        await coordinator.spawn("cleaner", remove_old_builds, "Clear out old builds."),
    ]
