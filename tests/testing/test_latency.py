"""The simulator's round-trip time and read counter."""

from datetime import datetime

import pytest

from session_router.testing import Simulator

from ..clocks import virtual_time  # noqa: F401

pytestmark = pytest.mark.anyio


async def test_request_arrives_halfway_through_round_trip():
    async with Simulator(latency=0.2) as sim, sim.client() as client:
        session_id = sim.session().id
        start_time = sim.now
        await client.get_session(session_id)
        assert sim.requests[-1].time - start_time == pytest.approx(0.1, abs=0.01)
        assert sim.now - start_time == pytest.approx(0.2, abs=0.01)


async def test_count_reads_excludes_writes_and_earlier_reads():
    async with Simulator(latency=0.2) as sim, sim.client() as client:
        session_id = sim.session().id
        await client.get_session(session_id)
        start_time = sim.now
        await client.list_events(session_id)
        await client.update_session(session_id, title="Renamed")
        assert sim.count_reads() == 2
        assert sim.count_reads(since=start_time) == 1


async def test_advance_timestamps_offsets_later_events_without_waiting():
    async with Simulator() as sim:
        sim_session = sim.session()
        earlier_event = sim_session.emit({"type": "agent.thinking"})
        sim.advance_timestamps(3600)
        later_event = sim_session.emit({"type": "agent.thinking"})
        earlier_time, later_time = (
            datetime.fromisoformat(event["processed_at"]) for event in (earlier_event, later_event)
        )
        assert (later_time - earlier_time).total_seconds() == pytest.approx(3600, abs=1)
        with pytest.raises(ValueError, match="seconds"):
            sim.advance_timestamps(-1)
