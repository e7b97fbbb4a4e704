"""Under random turns, edits and faults, each prompt matches the local history and no call is lost or repeated."""

import contextlib
import itertools
from collections import Counter
from random import Random

import anyio
import pytest

from session_router import APIError, LimitError, Router
from session_router.testing import Says, Simulator

from ..session.support import allow_all_calls, register_work_tool
from .support import CACHE_BREAKPOINT, THINKING_BLOCK, strip_breakpoints

pytestmark = pytest.mark.anyio


class RandomScenario:
    def __init__(self, sim, client, seed):
        self.sim = sim
        self.client = client
        self.random = Random(seed)
        self.counter = itertools.count()
        self.router = Router()
        self.starts = register_work_tool(self.router, seconds=2, permission="ask")
        allow_all_calls(self.router)
        self.fields = {"model": "m", "max_tokens": 9, "max_turns": 4, "grace": seed % 2 * 5, "store": ":memory:"}
        self.conversation = self.router.conversation(client, id=f"trial {seed}", **self.fields)
        self.pending_content = None
        self.request_counts = Counter()
        sim.messages.model = self.generate_reply
        sim.messages.broken_stream_uses_id = self.random.random() < 0.5
        sim.faults.chaos(errors=0.04, rate_limits=0.02, drops=0.04)

    def generate_reply(self, prompt):
        local_messages = strip_breakpoints(self.conversation.messages)
        prompt_messages = strip_breakpoints(prompt.messages)
        assert prompt_messages in (
            local_messages,
            [*local_messages, {"role": "user", "content": strip_breakpoints(self.pending_content)}],
        )
        self.request_counts[prompt.request.get("thread", {}).get("type", "plain")] += 1
        random = self.random
        text = f"reply {next(self.counter)}"
        call = Says.call("work")
        content, options = random.choice(
            [
                *[([text], {}), ([THINKING_BLOCK, text], {})] * 3,
                *[([THINKING_BLOCK, text, call], {}), ([call, call], {})] * 2,
                ([text, Says.call("work", '{"cut')], {"stop_reason": "max_tokens"}),
                ([THINKING_BLOCK], {"stop_reason": "max_tokens"}),
                ([text], {"stop_reason": "pause_turn"}),
                ([text, call], {"stop_reason": "refusal"}),
                ([text], {"fallback": True}),
            ]
        )
        if random.random() < 0.12:
            options |= {"cut": random.choice(["clean", "error", "reset", "stall"]), "short_by": random.randint(1, 6)}
        return Says(*content, seconds=random.choice([0, 1]), **options)

    async def send_message(self):
        text = f"message {next(self.counter)}"
        self.pending_content = [{"type": "text", "text": text, **CACHE_BREAKPOINT}] * self.random.randint(1, 5)
        reply = None
        with anyio.move_on_after(self.random.choice([0.5, 1.5, 2.5, 4.5, *[9999] * 8])):
            with contextlib.suppress(APIError, LimitError):
                reply = await self.conversation.send(*self.pending_content)
        copy_count = [message["content"] for message in self.conversation.messages].count(
            strip_breakpoints(self.pending_content)
        )
        assert copy_count == 1 if reply and reply.stop_reason != "refusal" else copy_count <= 1

    async def resume_turn(self):
        with anyio.move_on_after(self.random.choice([1.5, 9999])), contextlib.suppress(APIError, LimitError):
            await self.conversation.resume()

    async def truncate_history(self):
        await self.conversation.edit(lambda messages: messages[: self.random.randint(0, len(messages))])

    async def update_fields(self):
        self.conversation.update(**{self.random.choice(["system", "model"]): f"version {next(self.counter)}"})

    async def reopen_conversation(self):
        previous = self.conversation
        new_id = f"{previous.id}+"
        await previous.load()
        self.conversation = self.random.choice(
            [
                previous.fork(id=new_id),
                self.router.conversation(self.client, id=new_id, exported=previous.export(), **self.fields),
                self.router.conversation(self.client, id=previous.id, **self.fields),
            ]
        )

    async def inject_thread_fault(self):
        messages = self.sim.messages
        messages.unsupported = ["hipaa"] * (self.random.random() < 0.1)
        messages.max_stored_bytes = self.random.choice([0, *[10**9] * 5])
        self.random.choice([messages.forget, lambda: None])()
        await anyio.sleep(self.random.choice([0, 200, 400]))

    async def run_steps(self):
        for _ in range(25):
            await self.random.choice(
                [
                    *[self.send_message] * 9,
                    self.resume_turn,
                    self.truncate_history,
                    self.update_fields,
                    self.reopen_conversation,
                    self.inject_thread_fault,
                ]
            )()
        assert len(set(self.starts)) == len(self.starts)
        # The simulator would also reject a call without its result, a fifth breakpoint or stale thinking.
        assert {request.error for request in self.sim.refusals} <= {
            "no such thread",
            "that message is being continued",
            "that message was already continued",
            "threads do not support this request",
        }


async def test_prompt_always_matches_the_local_history():
    total_counts = Counter()
    for seed in range(30):
        async with Simulator(seed=seed) as sim, sim.client() as client:
            scenario = RandomScenario(sim, client, seed)
            await scenario.run_steps()
        total_counts += scenario.request_counts + Counter(tool=len(scenario.starts), refused=len(sim.refusals))
    assert all(total_counts[kind] >= 10 for kind in ("create", "continue", "plain", "tool", "refused")), total_counts
