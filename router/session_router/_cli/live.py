"""The live view of `watch`: a scrolling transcript above a tree that is redrawn on each frame."""

import re
import textwrap
from collections.abc import Mapping
from typing import NoReturn

import anyio
import click

from .. import Session, events
from .tree import Node, build_tree, get_printable_spans, iter_rows

try:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.rule import Rule
    from rich.text import Text
except ImportError:
    raise click.ClickException(
        "The live view needs an extra: pip install 'session-router[cli]'. Or pass --plain."
    ) from None

_FRAME_INTERVAL = 0.1
_SPEAKER_PATTERN = re.compile(r"^\S.*?(?=  )")
_CONTINUATION_INDENT = " " * 14 + "| "


class LiveView:
    """Passes all text to rich as `Text`, so that agent output is never parsed as markup."""

    def __init__(self, previews: Mapping[str, events.Preview]) -> None:
        self._previews = previews
        self._console = Console()
        self._pending_lines: list[str] = []
        self._last_frame: object = None

    def append_line(self, line: str) -> None:
        self._pending_lines.append(line)  # buffered until the next frame, since each print redraws the tree

    async def draw_forever(self, session: Session) -> NoReturn:
        """Draw until cancelled, and leave the last frame on the screen."""
        # Refresh from this task, since rich's refresh thread would read the session while it changes.
        with Live(console=self._console, auto_refresh=False) as live:
            try:
                while True:
                    self._draw_frame(live, session)
                    await anyio.sleep(_FRAME_INTERVAL)
            finally:
                self._draw_frame(live, session)

    def _draw_frame(self, live: Live, session: Session) -> None:
        max_rows = max(self._console.height - 3, 2)
        rows = list(iter_rows(build_tree(session, self._previews)))
        if len(rows) > max_rows:
            rows = list(iter_rows(build_tree(session, self._previews, compact=True)))
        if len(rows) > max_rows:
            rows[max_rows - 1 :] = [("", Node([(f"… {len(rows) - max_rows + 1} more rows", "dim")]))]
        if not self._pending_lines and self._last_frame == (rows, self._console.size):
            return
        self._last_frame = rows, self._console.size
        rule = Rule(Text(session.id, "dim"), align="left", style="dim")
        live.update(Group(rule, *(self._render_row(prefix, node) for prefix, node in rows)))
        lines = self._pending_lines
        self._pending_lines = []
        if lines:
            self._console.print(Text("\n").join(map(self._wrap_line, lines)))
        live.refresh()

    def _render_row(self, prefix: str, node: Node) -> Text:
        text = Text("  ").join(Text(*span) for span in get_printable_spans(node))
        max_width = max(self._console.width - len(prefix), 2)
        if node.is_streaming and text.cell_len > max_width:
            text = text[-max_width:]
            while text.cell_len >= max_width:
                text = text[1:]
            prefix += "…"
        return Text.assemble((prefix, "dim"), text, no_wrap=True, overflow="ellipsis")

    def _wrap_line(self, line: str) -> Text:
        width = max(self._console.width, 2 * len(_CONTINUATION_INDENT))
        text = Text(textwrap.fill(line, width, subsequent_indent=_CONTINUATION_INDENT))
        if speaker := _SPEAKER_PATTERN.match(line):
            text.stylize("bold blue", 0, speaker.end())
        return text
