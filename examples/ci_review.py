"""A CI job: a coordinator and three subagents review a diff, within a cost cap. It exits with 0 only if they approve.

python examples/ci_review.py [DIFF] [--live]
"""

import sys
from dataclasses import dataclass
from typing import Literal

import anyio
from stage import create_agent_and_environment, open_client

from session_router import Done, Router


@dataclass
class Report:
    verdict: Literal["approve", "request_changes"]
    findings: list[str]


router = Router(output_type=Report)
AGENT = {"tools": [{"type": "agent_toolset_20260401"}], "multiagent": {"type": "multiagent_20261001"}}
BUDGET = {"type": "limit", "max_list_cost": {"amount": "200", "currency": "USD"}}  # in cents
TASK = "Have three subagents review /mnt/session/uploads/change.diff, for security, tests and style. Then report."


async def review_diff(diff) -> int:
    async with open_client(script) as client:
        agent, environment = await create_agent_and_environment(client, **AGENT)
        async with router.start_session(
            client, agent=agent, environment_id=environment, files={"change.diff": diff}, budget=BUDGET
        ) as session:
            outcome = await session.run(TASK, timeout=900)
    if not isinstance(outcome, Done) or outcome.failed_threads:
        print(f"The review is incomplete: {type(outcome).__name__}, {len(outcome.failed_threads)} subagents failed")
        return 2
    print(outcome.output.verdict, *outcome.output.findings, sep="\n- ")
    return 0 if outcome.output.verdict == "approve" else 1


async def script(agent):
    """Replaces the model on the simulator."""
    diff = agent.session.uploads["change.diff"]

    async def review_security(reviewer):
        return "eval() runs the user's input." if b"eval(" in diff else "No findings."

    async def review_other(reviewer):
        return "No findings."

    reports = [
        await agent.delegate("security", review_security),
        await agent.delegate("tests", review_other),
        await agent.delegate("style", review_other),
    ]
    findings = [report for report in reports if report != "No findings."]
    await agent.call("submit_output", {"verdict": "request_changes" if findings else "approve", "findings": findings})


if __name__ == "__main__":
    paths = [argument for argument in sys.argv[1:] if argument != "--live"]
    sys.exit(anyio.run(review_diff, paths[0] if paths else b"+print('Hello')\n"))
