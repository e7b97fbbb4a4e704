"""`Preview`, the only event that the router creates and the server does not send."""

from typing import Any, Literal

from attrs import field, frozen

from .base import PreviewEvent


@frozen
class ChunkPrefix:
    """The first `count` chunks of a message. All of its previews share the list, so memory is linear in its length."""

    chunks: list[tuple[int, str]] = field(factory=list, repr=False, eq=False)
    """Pairs of block index and text."""
    count: int = 0


class Preview(PreviewEvent):
    """A message that is being generated. `id` is the id that the finished `AgentMessage` will have.

    A preview is `streaming` until it ends, exactly once, as `final` or `abandoned`. The final text replaces the
    streamed text, which may have gaps. Abandoned text was never part of the session.
    """

    type = "preview"
    state: Literal["streaming", "final", "abandoned"]
    delta: str = ""
    """The text that this event adds."""
    _prefix: ChunkPrefix = ChunkPrefix()

    @property
    def raw(self) -> dict[str, Any]:
        """The preview's fields."""
        return {"type": self.type, "id": self.id, "processed_at": None, "state": self.state, "delta": self.delta}

    @property
    def text(self) -> str:
        """The text of this preview and of all earlier previews of the message."""
        chunks = self._prefix.chunks[: self._prefix.count]
        return "".join([text for _, text in sorted(chunks, key=lambda chunk: chunk[0])])
