"""Attaches to a finished session with a long history, in which another client may just have started a turn."""

import anyio
from attrs import evolve

from session_router import Done, Router
from session_router.testing import Quirks

from .trial import EXTERNAL_API_KEY, Trial

HISTORY_MESSAGE_COUNT = 520


class FinishedSessionTrial(Trial):
    def build_quirks(self):
        return evolve(Quirks.random(self.seed), list_lag=self.rng.choice([0, 2, 2]))

    def create_session(self):
        return self.sim.session(self.run_primary_thread)

    async def run_primary_thread(self, agent):
        if agent.message == "first":
            for _ in range(HISTORY_MESSAGE_COUNT):
                self.sim_session.emit({"type": "agent.thinking"})
        await agent.think(self.rng.choice([0, 0, 0.1, 1, 5]))
        await agent.say(agent.message)

    async def run(self):
        self.attach_faults = self.fault_profile
        self.fault_profile = {}
        return await super().run()

    async def run_processes(self):
        async with self.sim.client(api_key=EXTERNAL_API_KEY) as external_client, self.sim.client() as client:
            expected_text = "first"
            await self.send_message(external_client, expected_text)
            await anyio.sleep(self.rng.choice([15, 60]))
            if self.rng.random() < 0.8:
                expected_text = "second"
                await self.send_message(external_client, expected_text)
                await anyio.sleep(self.rng.choice([0, self.rng.uniform(0, 0.6), self.rng.uniform(0, 4)]))
            self.sim.faults.chaos(**{name: rate for name, rate in self.attach_faults.items() if name != "drops"})
            async with Router().attach(client, self.sim_session.id, store=self.store) as session:
                outcome = await session.wait()
            is_current = isinstance(outcome, Done) and outcome.text == expected_text
            self.check_guarantee(5, is_current, f"{outcome!r} is not the outcome of the {expected_text} turn")

    async def send_message(self, client, text):
        message = {"type": "user.message", "content": [{"type": "text", "text": text}]}
        await client.send_events(self.sim_session.id, [message])

    def check_sent_events(self):
        """The router sends nothing in this trial."""
