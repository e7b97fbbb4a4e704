"""Evaluates type annotations: deferred names, `type` aliases and type parameters."""

import annotationlib
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature, with a ForwardRef for each name that is undefined at run time."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def evaluate_hint(annotation: Any, owner: Any) -> Any:
    """Evaluate one annotation in the scope of a function, class or alias. Raises NameError for an undefined name."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    namespace = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    type_parameters = {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, namespace, type_parameters, include_extras=True)["hint"]
    except AttributeError as error:  # for example, a submodule that was not imported
        raise NameError(error) from None


def get_base_type(hint: Any) -> Any:
    """Return `list` for `list[int]`, or `hint` itself if it has no type arguments."""
    return typing.get_origin(hint) or hint


def is_alias(hint: Any) -> bool:
    # Compared by name, because typing_extensions may define its own class.
    return type(get_base_type(hint)).__name__ == "TypeAliasType"


def expand_alias(hint: Any) -> Any:
    alias = get_base_type(hint)
    return substitute_type_arguments(evaluate_hint(alias.__value__, alias), get_type_arguments(hint))


def get_type_arguments(hint: Any) -> dict[Any, Any]:
    """Map the type parameters of a generic class or alias to the arguments that `hint` gives them."""
    parameters = getattr(get_base_type(hint), "__parameters__", ())
    return dict(zip(parameters, typing.get_args(hint), strict=False))


def substitute_type_arguments(hint: Any, arguments: Mapping[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return arguments.get(hint, hint)
    if arguments and typing.get_origin(hint) and (parameters := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(parameter, parameter) for parameter in parameters)]
    return hint


def get_class_hints(hint: Any) -> dict[str, Any]:
    """Return the annotations of a class, substituting its type arguments and those of its generic bases."""
    cls = get_base_type(hint)
    arguments = get_type_arguments(hint)
    declared = typing.get_type_hints(cls, include_extras=True)
    hints = {name: substitute_type_arguments(value, arguments) for name, value in declared.items()}
    for base in types.get_original_bases(cls):
        base_class = get_base_type(base)
        if isinstance(base_class, type) and base_class is not typing.Generic and issubclass(base_class, typing.Generic):
            inherited = typing.get_type_hints(base_class, include_extras=True)
            resolved = get_class_hints(substitute_type_arguments(base, arguments))
            hints |= {name: value for name, value in resolved.items() if inherited[name] == declared.get(name)}
    return hints


def list_union_members(hint: Any) -> list[Any]:
    """Return the types that `hint` accepts, expanding unions, Annotated, aliases and NewType."""
    origin = typing.get_origin(hint)
    if is_alias(hint):
        return list_union_members(expand_alias(hint))
    if isinstance(hint, typing.NewType):
        return list_union_members(hint.__supertype__)
    if origin is typing.Annotated:
        return list_union_members(hint.__origin__)
    if origin is typing.Union:
        return [member for argument in typing.get_args(hint) for member in list_union_members(argument)]
    return [hint]
