"""Keeps a request within the API's limit on `cache_control` breakpoints."""

from collections.abc import Iterator

from .._handler_api.content import JsonObject

MAX_BREAKPOINTS = 4
BREAKPOINT_KEY = "cache_control"
_NESTED_BLOCK_FIELDS = ("content", "source", "tool_references")  # never `input` or a schema, which are free-form data


def trim_breakpoints(tree: object, max_count: int) -> int:
    """Remove all but the last `max_count` breakpoints from messages, blocks or tools. Return how many remain."""
    marked_blocks = list(_iter_marked_blocks(tree))
    excess_count = max(len(marked_blocks) - max_count, 0)
    for block in marked_blocks[:excess_count]:
        del block[BREAKPOINT_KEY]
    return len(marked_blocks) - excess_count


def _iter_marked_blocks(tree: object) -> Iterator[JsonObject]:
    if isinstance(tree, list):
        for item in tree:
            yield from _iter_marked_blocks(item)
    elif isinstance(tree, dict):
        for name in _NESTED_BLOCK_FIELDS:
            yield from _iter_marked_blocks(tree.get(name))
        if tree.get(BREAKPOINT_KEY):
            yield tree
