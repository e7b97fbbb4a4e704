"""Renders a session's current state as a tree."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from attrs import Factory, frozen

from session_handlers.inert import visible

from .. import Run, Session, Thread, events
from .output import format_call, format_dollars, get_cost_cents

type Span = tuple[str, str]
"""Text and its rich style."""

_STYLES_BY_STATE = {
    "running": "green",
    "completed": "green",
    "rescheduling": "yellow",
    "requires_action": "bold yellow",
    "error": "red",
}


@frozen
class Node:
    spans: list[Span]
    children: list[Node] = Factory(list)
    is_idle: bool = False
    """The thread is not working, so its row is collapsed when the terminal is too short."""
    is_streaming: bool = False
    """The text is still streaming, so truncate its start instead of its end."""


def build_tree(session: Session, previews: Mapping[str, events.Preview], *, compact: bool = False) -> Node:
    """`previews` maps thread ids to streaming messages. `compact` replaces idle threads with a count."""
    nodes_by_run_id: dict[str | None, list[Node]] = defaultdict(list)
    for thread in session.threads.values():
        if not thread.is_primary:
            run_id = thread.run_id if thread.run_id in session.runs else None
            nodes_by_run_id[run_id].append(_build_thread_node(thread, previews))
    if compact:
        nodes_by_run_id |= {run_id: _collapse_idle_nodes(nodes) for run_id, nodes in nodes_by_run_id.items()}
    primary = _build_thread_node(session.primary, previews)
    primary.children.extend(nodes_by_run_id[None])
    primary.children.extend(_build_run_node(run, nodes_by_run_id[run.id]) for run in session.runs.values())
    usage = session.usage
    # The session's total is reported only around idle events, so the sum of its threads may be more recent.
    thread_cents = sum(get_cost_cents(thread.usage) or 0 for thread in session.threads.values())
    cost = format_dollars(max(get_cost_cents(usage) or 0, thread_cents))
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    return Node([("session", "bold"), _format_state(session.status), (cost, "cyan"), (tokens, "dim")], [primary])


def iter_rows(node: Node, prefix: str = "", margin: str = "") -> Iterator[tuple[str, Node]]:
    """Yield each node with the branch characters that precede it."""
    yield prefix, node
    for child in node.children:
        branch, child_margin = ("└─ ", "   ") if child is node.children[-1] else ("├─ ", "│  ")
        yield from iter_rows(child, margin + branch, margin + child_margin)


def get_printable_spans(node: Node) -> list[Span]:
    """Return the node's non-empty spans, with control characters escaped."""
    return [(visible(text), style) for text, style in node.spans if text]


def _build_thread_node(thread: Thread, previews: Mapping[str, events.Preview]) -> Node:
    details = []
    for call in thread.open_calls:
        requirement = "needs approval" if call.asks else "needs a result"
        details.append(Node([(requirement, "yellow"), (format_call(call.full_name, call.input), "")]))
    if preview := previews.get(thread.id):
        details.append(Node([(" ".join(preview.text[-500:].split()) + "▌", "italic")], is_streaming=True))
    label = [
        (thread.agent_name or thread.id, "bold"),
        _format_state(thread.state),
        (format_dollars(get_cost_cents(thread.usage)), "cyan"),
    ]
    return Node(label, details, is_idle=not (thread.working or details))


def _build_run_node(run: Run, threads: list[Node]) -> Node:
    ended_by_id = {phase.id: phase.ended for phase in run.phases}
    names = {phase.id: phase.name for phase in run.declared_phases} | {phase.id: phase.name for phase in run.phases}
    phases = [_format_phase(name or id, ended_by_id.get(id)) for id, name in names.items()]
    label = [(f"workflow {run.name}", "bold magenta"), _format_state(run.result.type if run.result else run.state)]
    return Node(label, [Node(phases), *threads] if phases else threads)


def _format_phase(name: str, has_ended: bool | None) -> Span:
    if has_ended is None:  # declared but not started
        return f"· {name}", "dim"
    return (f"✓ {name}", "green") if has_ended else (f"▶ {name}", "bold")


def _collapse_idle_nodes(nodes: list[Node]) -> list[Node]:
    active_nodes = [node for node in nodes if not node.is_idle]
    idle_count = len(nodes) - len(active_nodes)
    return [*active_nodes, Node([(f"{idle_count} not working", "dim")])] if idle_count > 1 else nodes


def _format_state(state: str) -> Span:
    return str(state), _STYLES_BY_STATE.get(state, "dim")
