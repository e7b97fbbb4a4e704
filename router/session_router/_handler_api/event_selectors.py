"""Parses the arguments that select event types, threads and thread states. None of them needs a `Context`."""

import fnmatch
from collections.abc import Collection, Iterable
from typing import Any

from .. import events
from .._core.threads import Thread, ThreadState
from ..errors import WiringError
from .signature_checks import format_suggestion

type EventType = str | type[events.Event]
type Names = str | Collection[str]

_CLASS_BY_TYPE: dict[str, type[events.Event]] = {**events.CLASSES, events.Preview.type: events.Preview}


def parse_thread_state(value: ThreadState | str) -> ThreadState:
    try:
        return ThreadState(value)
    except ValueError:
        hint = format_suggestion(str(value), map(str, ThreadState))
        raise WiringError(f"{value!r} is not a thread state.{hint} Valid states: {', '.join(ThreadState)}.") from None


def parse_thread_selector(value: object) -> frozenset[str] | None:
    """Validate a `thread=` argument. None selects all threads."""
    selector = parse_names("thread", value)
    for name in selector or ():
        if name not in ("primary", "children") and not _may_be_thread_id(name):
            raise WiringError(
                f"thread={name!r} is not 'primary', 'children' or a thread's id."
                f"{format_suggestion(name, ['primary', 'children']) or ' For an agent by name, use agent=.'}"
            )
    return selector


def is_thread_selected(selector: frozenset[str] | None, thread: Thread) -> bool:
    return selector is None or ("primary" if thread.is_primary else "children") in selector or thread.id in selector


def resolve_event_classes(types: Iterable[EventType]) -> frozenset[type[events.Event]]:
    """Return the concrete event classes that `types` (classes, type names and glob patterns) select."""
    return frozenset(cls for value in types for cls in _expand_event_type(value))


def _expand_event_type(value: EventType) -> list[type[events.Event]]:
    all_classes: list[type[events.Event]] = [*_CLASS_BY_TYPE.values(), events.Unknown]
    non_preview_classes = [cls for cls in all_classes if not issubclass(cls, events.PreviewEvent)]
    if value in ("*", events.Event):
        return non_preview_classes
    if isinstance(value, type) and issubclass(value, events.Event):
        return [cls for cls in all_classes if issubclass(cls, value)]
    if not isinstance(value, str):
        raise WiringError(
            f"{value!r} is not an event type. Pass one, as in `@router.on(events.AgentMessage)`, "
            '`@router.on("agent.message")` or `@router.on("*")`.'
        )
    if matches := [cls for name, cls in _CLASS_BY_TYPE.items() if fnmatch.fnmatchcase(name, value)]:
        return matches
    raise WiringError(
        f"No event type matches {value!r}.{format_suggestion(value, _CLASS_BY_TYPE)} "
        "Types that are newer than this library arrive as events.Unknown."
    )


def _may_be_thread_id(text: str) -> bool:
    """Thread ids are opaque, so this rejects only text that looks like a name, such as `code_reviewer`."""
    return text.startswith("sthr_") or ("_" in text and any(map(str.isdigit, text)))


def parse_names(parameter_name: str, value: object) -> frozenset[str] | None:
    if value is None:
        return None
    names: list[Any] = list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise WiringError(f"{parameter_name}= must be a name or a list of names, not {value!r}.")
    if patterns := [name for name in names if "*" in name]:
        raise WiringError(f"{parameter_name}={patterns[0]!r}: names match exactly. List them, or use when=.")
    return frozenset(names)
