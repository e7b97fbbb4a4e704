"""The manual's diagram of thread states must match `TRANSITIONS`."""

from pathlib import Path

from session_router import ThreadState
from session_router._core.threads import TRANSITIONS


def render_diagram():
    edges = [
        f"    {source} --> {target}"
        for source in TRANSITIONS
        for target in ThreadState
        if target in TRANSITIONS[source]
    ]
    return "\n".join(["stateDiagram-v2", "    [*] --> idle", *edges])


def test_manual_diagram_matches_transition_table():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "sessions.md").read_text()
    assert f"```mermaid\n{render_diagram()}\n```" in page, render_diagram()
