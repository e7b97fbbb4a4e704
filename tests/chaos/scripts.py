"""Simulator scripts for random multi-agent sessions.

In a call's input, `approval` selects the approver's behaviour and `seconds` is the tool's duration.
"""

from functools import partial
from random import Random

APPROVAL_MODES = ["allow"] * 6 + ["deny", "random", "raise", "hang", "abstain", "invalid", "escalate"]
ALLOWABLE_MODES = {"allow", "random", "escalate"}


def make_random_call(rng, agent):
    tool_input = {"approval": rng.choice(APPROVAL_MODES), "seconds": rng.choice([0, 0, 0.3, 4, 25])}
    name = rng.choice(["bash", "search", "charge", "charge", "lookup", "pay"])
    if name == "pay":
        tool_input["order"] = f"order-{rng.randrange(3)}"
    permissions = ["ask", "ask", "allow", "deny"]
    # A call with permission=None waits for an idle event, which a session with async_tools may never emit.
    if name not in ("bash", "search") and not agent.session.async_tools:
        permissions.append(None)
    return agent.call(name, tool_input, permission=rng.choice(permissions), server="docs" if name == "search" else None)


async def run_random_steps(seed, agent):
    """Run any thread's steps. Each thread has its own `Random`, so that scheduling does not change the steps."""
    rng = Random(f"{seed} {agent.message}")
    for step_index in range(rng.randint(1, 4)):
        match rng.choice(["say", "think", "calls", "calls", "calls", "retry"]):
            case "say":
                await agent.say(f"step {step_index}")
            case "think":
                await agent.think(rng.choice([0.1, 3, 40]))
            case "retry":
                await agent.retry(after=1)
            case "calls":
                await agent.gather(*(make_random_call(rng, agent) for _ in range(rng.randint(1, 4))))


async def run_primary_thread(seed, agent):
    rng = Random(f"{seed} lead {agent.message}")
    run_steps = partial(run_random_steps, seed)

    async def run_workflow(run):
        for phase_index in range(rng.randint(1, 2)):
            async with run.phase("work"):
                tasks = [f"{agent.message} {phase_index} {index}" for index in range(rng.randint(1, 3))]
                await run.agents(run_steps, *tasks)

    child_count = rng.randint(0, 3)
    children = [await agent.spawn("helper", run_steps, f"{agent.message} task {index}") for index in range(child_count)]
    await run_steps(agent)
    if rng.random() < 0.2:
        await agent.consult("Take care")
    if rng.random() < 0.3:
        await agent.workflow("audit", run_workflow, phases=["work"])
    for child in children:
        await child.report()
    await agent.say(f"finished {agent.message}")


async def run_primary_thread_with_escalation(seed, agent):
    """Start most turns with calls that only an escalation can decide, so that the session waits for nothing else."""
    rng = Random(f"{seed} escalation {agent.message}")

    async def make_escalated_calls(caller):
        tool_input = {"approval": "escalate", "seconds": rng.choice([0, 4])}
        names = rng.choices(["bash", "charge"], k=rng.randint(1, 2))
        await caller.gather(*(caller.call(name, tool_input, permission="ask") for name in names))

    match rng.choice(["primary", "primary", "child", "none"]):
        case "primary":
            await make_escalated_calls(agent)
        case "child":
            await agent.delegate("helper", make_escalated_calls)
    if rng.random() < 0.3:
        await run_primary_thread(seed, agent)
    else:
        await run_random_steps(seed, agent)
        await agent.say(f"finished {agent.message}")
