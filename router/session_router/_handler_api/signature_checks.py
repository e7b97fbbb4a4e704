"""Validates handlers at registration, so that a wrong signature fails early."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..errors import WiringError
from .hints import evaluate_hint, get_signature, list_union_members


def iter_wrapped_callables(function: Any) -> Iterator[Any]:
    """Yield `function` and each callable that it wraps: through partials, decorators and an object's `__call__`."""
    yield function
    if isinstance(function, functools.partial):
        yield from iter_wrapped_callables(function.func)
    elif hasattr(function, "__wrapped__"):
        yield from iter_wrapped_callables(function.__wrapped__)
    elif callable(function) and inspect.isfunction(type(function).__call__):
        yield from iter_wrapped_callables(type(function).__call__)


def unwrap_partials(function: object) -> Any:
    return next(layer for layer in iter_wrapped_callables(function) if not isinstance(layer, functools.partial))


def get_function_name(function: object) -> str:
    function = unwrap_partials(function)
    return getattr(function, "__qualname__", type(function).__qualname__)


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return a " Did you mean ...?" sentence for the closest of `candidates`, or an empty string."""
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def is_async(function: object) -> bool:
    function = unwrap_partials(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def get_parameter_hint(function: object, parameter: inspect.Parameter) -> Any:
    """Evaluate the annotation of `parameter` only, since others may use names imported under TYPE_CHECKING.

    Raises NameError if this annotation uses an undefined name.
    """
    *_, innermost = iter_wrapped_callables(function)
    return evaluate_hint(parameter.annotation, innermost)


def get_bound_keywords(function: object) -> set[str]:
    """Return the keywords that partials have bound, which a signature reports as ordinary defaults."""
    return {
        name
        for layer in iter_wrapped_callables(function)
        if isinstance(layer, functools.partial)
        for name in layer.keywords
    }


def accepts_argument_count(function: Callable[..., object], argument_count: int) -> bool:
    """Whether `function` can be called with `argument_count` positional arguments."""
    try:
        get_signature(function).bind(*range(argument_count))
    except TypeError:
        return False
    except ValueError:
        pass  # some functions written in C have no signature
    return True


def check_handler(function: object, role: str, parameters: dict[str, Sequence[type]]) -> None:
    """Raise WiringError unless `function` is async and accepts `parameters`, which maps names to argument classes."""
    name = get_function_name(function)
    advice = f"Write it as `async def {name.rpartition('.')[2]}({', '.join(parameters)})`."
    if not callable(function) or not is_async(function):
        raise WiringError(f"The {role} {name} is not an async function. {advice}")
    if not accepts_argument_count(function, len(parameters)):
        raise WiringError(f"The {role} {name} must take {len(parameters)} arguments. {advice}")
    for parameter, classes in zip(get_signature(function).parameters.values(), parameters.values(), strict=False):
        try:
            members = list_union_members(get_parameter_hint(function, parameter))
        except NameError:
            continue
        for argument_class in classes:
            if not any(_accepts_class(member, argument_class) for member in members):
                raise WiringError(
                    f"The {role} {name} would get {argument_class.__name__} as `{parameter.name}`, "
                    "which its annotation excludes. "
                    f"Correct the annotation or the decorator's arguments. {advice}"
                )


def check_duration(parameter_name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise WiringError(f"{parameter_name} must be a number of seconds above zero, not {seconds!r}.")


def _accepts_class(hint: Any, argument_class: type) -> bool:
    if hint in (Any, inspect.Parameter.empty) or not isinstance(hint, type) or getattr(hint, "_is_protocol", False):
        return True
    return issubclass(argument_class, hint)
