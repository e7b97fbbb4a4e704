"""Encodes a workload before timing starts, so that the server only writes bytes during a trial."""

import functools
import itertools
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import attrs
from msgspec import Raw, json

from .workloads import CHILD_STREAM_KEY, WORKLOADS, JsonObject, build_expected_answer


@attrs.frozen
class TrialConfig:
    """The body of `POST /trials`: which events the server sends, and how."""

    workload: str
    """A key of `WORKLOADS`."""
    options: JsonObject
    """Keyword arguments for the workload's generator."""
    frames_per_chunk: int = 100
    max_chunk_bytes: int = 2**30
    """Longer HTTP chunks are split."""
    burst_interval: float = 0
    """Seconds between bursts."""
    is_history_only: bool = False
    """The events are in the history from the start, and are not streamed."""


@attrs.frozen
class EncodedBatch:
    """The events of one burst that belong to one stream."""

    thread_id: str | None
    """None for the primary thread."""
    stream_bytes: bytes
    history: list[Raw]
    call_ids: list[str]
    """The calls that require an answer."""


class Script:
    """An encoded workload, with the ids of the events and calls that a side must process."""

    def __init__(self, config: TrialConfig) -> None:
        self.config = config
        self.bursts: list[list[EncodedBatch]] = []
        self.event_ids: list[str] = []
        start_time = datetime.now(UTC).replace(tzinfo=None)
        self._timestamps = (
            (start_time + timedelta(microseconds=offset)).isoformat(timespec="microseconds") + "Z"
            for offset in itertools.count()
        )
        for burst in WORKLOADS[config.workload](**config.options):
            events_by_thread = defaultdict(list)
            for event in burst:
                events_by_thread[event.pop(CHILD_STREAM_KEY, None)].append(event)
            batches = [self._encode_batch(thread_id, events) for thread_id, events in events_by_thread.items()]
            self.bursts.append(batches)
        self.call_ids = [call_id for burst in self.bursts for batch in burst for call_id in batch.call_ids]

    def _encode_batch(self, thread_id: str | None, events: list[JsonObject]) -> EncodedBatch:
        stored_events = [event for event in events if "id" in event]  # previews have no id
        for event in stored_events:
            event["processed_at"] = next(self._timestamps)
            self.event_ids.append(event["id"])
        payloads = [json.encode(event, order="sorted") for event in events]
        history = [Raw(payload) for payload, event in zip(payloads, events, strict=True) if "id" in event]
        if self.config.is_history_only:
            return EncodedBatch(thread_id, b"", history, [])
        call_ids = [event["id"] for event in stored_events if build_expected_answer(event)]
        return EncodedBatch(thread_id, _encode_stream(payloads, self.config), history, call_ids)


@functools.lru_cache(maxsize=4)
def build_script(config_json: bytes) -> Script:
    return Script(json.decode(config_json, type=TrialConfig))


def _encode_stream(payloads: list[bytes], config: TrialConfig) -> bytes:
    """Wrap each payload in an SSE frame, and the frames in HTTP chunked transfer encoding."""
    frames = [b"event: message\ndata: %b\n\n" % payload for payload in payloads]
    groups = map(b"".join, itertools.batched(frames, config.frames_per_chunk, strict=False))
    max_bytes = config.max_chunk_bytes
    chunks = (group[start : start + max_bytes] for group in groups for start in range(0, len(group), max_bytes))
    return b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
