"""Reconciles the preview frames of one connection with their final `agent.message` events."""

from collections.abc import Callable

from .. import events
from ..events.preview import ChunkPrefix, Preview


class PreviewTracker:
    def __init__(self, is_final: Callable[[str], bool]) -> None:
        self._is_final = is_final
        self._chunks_by_id: dict[str, list[tuple[int, str]]] = {}

    def apply_event(self, event: events.Event) -> list[Preview]:
        match event:
            # A listing can be ahead of the stream, and may already have returned the final event.
            case events.EventStart(event=announced) if announced.type == "agent.message":
                if not self._is_final(announced.id):
                    self._chunks_by_id.setdefault(announced.id, [])
            case events.EventDelta(event_id=event_id, delta=delta) if (
                event_id in self._chunks_by_id and delta.content.text
            ):
                chunks = self._chunks_by_id[event_id]
                chunks.append((delta.index or 0, delta.content.text))
                prefix = ChunkPrefix(chunks, len(chunks))
                return [Preview(id=event_id, state="streaming", delta=delta.content.text, _prefix=prefix)]
            case events.AgentMessage(id=event_id) if event_id in self._chunks_by_id:
                streamed_text = self._close_preview(event_id).text
                remainder = event.text[len(streamed_text) :] if event.text.startswith(streamed_text) else ""
                return [Preview(id=event_id, state="final", delta=remainder, _prefix=ChunkPrefix([(0, event.text)], 1))]
            case events.SpanModelRequestEnd():
                return self.abandon_previews()
        return []

    def finish_previews(self, page: list[events.Event]) -> list[Preview]:
        """Finalize the previews whose messages are in a `page` of history."""
        return [preview for event in page if event.id in self._chunks_by_id for preview in self.apply_event(event)]

    def abandon_previews(self) -> list[Preview]:
        return [self._close_preview(event_id) for event_id in list(self._chunks_by_id)]

    def _close_preview(self, event_id: str) -> Preview:
        chunks = self._chunks_by_id.pop(event_id)
        return Preview(id=event_id, state="abandoned", _prefix=ChunkPrefix(chunks, len(chunks)))
