"""A tool's business key, which identifies the calls that are duplicates of one request."""

from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from ..._core.calls import Call, normalize_numbers
from ..context import Context
from ..hints import get_signature, list_union_members
from ..json_values import convert_to_builtin, is_pydantic_model, is_secret
from ..signature_checks import format_suggestion, get_bound_keywords, get_parameter_hint, is_async


class BusinessKey:
    """Computes the key of a call from the tool's `key` option.

    Raises TypeError if `key` does not match the tool's parameters. The caller adds the message's subject.
    """

    def __init__(
        self,
        key: str | Sequence[str] | Callable[..., object],
        input_names: Collection[str],
        tool_injected: Mapping[str, type],
    ) -> None:
        self._function = key if callable(key) else None
        self._injected: dict[str, type] = {}
        if callable(key):
            if is_async(key):
                raise TypeError("needs key= to be a plain function, not an async one.")
            self._parameter_names = self._inspect_key_function(
                key, input_names, {"call": Call, "ctx": Context, **tool_injected}
            )
        elif isinstance(key, Collection):
            self._parameter_names = [key] if isinstance(key, str) else list(key)
        else:
            raise TypeError("needs key= to be a parameter name, a list of names or a function.")
        for name in self._parameter_names:
            if name not in input_names:
                raise TypeError(f"has no parameter {name!r} for its key.{format_suggestion(name, input_names)}")
        if not self._parameter_names and not self._injected:
            raise TypeError("needs its key to use at least one parameter.")

    def compute_value(self, arguments: dict[str, Any], call: Call, ctx: Context) -> str | None:
        """Return the key as canonical JSON. Its hash is stored, so the encoding must not change."""
        key_arguments = {name: arguments.get(name) for name in self._parameter_names}
        injected = {name: call if cls is Call else ctx for name, cls in self._injected.items()}
        value = self._function(**key_arguments, **injected) if self._function else list(key_arguments.values())
        value = normalize_numbers(
            msgspec.to_builtins(
                value, builtin_types=[Decimal], str_keys=True, order="deterministic", enc_hook=_convert_key_part
            )
        )
        # A key whose parts are all None is no key. Otherwise unrelated calls would share the first call's result.
        if all(part is None for part in (value if isinstance(value, list) else [value])):
            return None
        return msgspec.json.encode(value, order="sorted").decode()

    def _inspect_key_function(
        self, function: Callable[..., object], input_names: Collection[str], injectable: Mapping[str, type]
    ) -> list[str]:
        """Record the parameters to inject, and return the names of the tool inputs that `function` takes."""
        names = []
        bound_keywords = get_bound_keywords(function)
        for name, parameter in get_signature(function).parameters.items():
            if name in bound_keywords and name not in input_names:
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"needs its key function to take `{name}` as a named parameter.")
            try:
                members = list_union_members(get_parameter_hint(function, parameter))
            except NameError:
                members = []
            if annotated := [cls for cls in (Call, Context) if cls in members]:
                self._injected[name] = annotated[0]
            elif name in injectable and name not in input_names:  # a lambda has no annotations
                self._injected[name] = injectable[name]
            else:
                names.append(name)
        return names


def _convert_key_part(value: Any) -> Any:
    """Masked or excluded values would give different requests the same key, so no serializer is used."""
    if is_secret(value):
        return value.get_secret_value()
    if is_pydantic_model(value):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    return convert_to_builtin(value)
