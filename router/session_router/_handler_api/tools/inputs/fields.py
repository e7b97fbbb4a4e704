"""The input fields of a function or a record class (dataclass, attrs, Struct, NamedTuple, TypedDict, pydantic)."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import attrs
import msgspec
from msgspec import NODEFAULT
lazy import pydantic
lazy import pydantic.fields

from ...hints import evaluate_hint, expand_alias, get_base_type, get_class_hints, is_alias
from ...json_values import get_package_name

_FIELD_SPECIFIER_PACKAGES = ("annotated_types", "attr", "dataclasses", "fastapi", "msgspec", "pydantic")


@attrs.frozen
class Field:
    name: str
    hint: Any
    default: Any = NODEFAULT
    default_factory: Callable[..., Any] | None = None
    json_name: str = attrs.Factory(lambda field: field.name, takes_self=True)
    init_name: str = attrs.Factory(lambda field: field.name, takes_self=True)
    is_optional_key: bool = False
    is_init_only: bool = False
    get_default: Callable[[dict[str, Any]], Any] | None = None
    """Computes the default from the preceding values, where the constructor would not apply it."""

    @property
    def is_required(self) -> bool:
        return self.default is NODEFAULT and self.default_factory is None and not self.is_optional_key


def is_typed_dict(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, msgspec.Struct)
        or dataclasses.is_dataclass(cls)
        or attrs.has(cls)
        or is_typed_dict(cls)
        or is_named_tuple(cls)
        or hasattr(cls, "__pydantic_fields__")
    )


def is_field_info(value: object) -> bool:
    return "pydantic" in sys.modules and isinstance(value, pydantic.fields.FieldInfo)


def read_parameter(parameter: inspect.Parameter, hint: Any) -> Field:
    default = parameter.default
    if default is parameter.empty:
        return _apply_field_info(Field(parameter.name, hint))
    is_specifier = get_package_name(default) in _FIELD_SPECIFIER_PACKAGES and not is_field_info(default)
    if is_specifier and default is not msgspec.UNSET and not hasattr(default, "__get_pydantic_core_schema__"):
        raise TypeError(f"a {type(default).__name__} is not a default value; put constraints in Annotated[...]")

    def get_default(values: dict[str, Any]) -> Any:
        return default.copy() if isinstance(default, list | dict | set) else default

    return _apply_field_info(Field(parameter.name, hint, default, get_default=get_default))


def read_fields(hint: Any) -> list[Field]:
    """The fields that the constructor of a record class accepts."""
    cls = get_base_type(hint)
    if hasattr(cls, "__pydantic_fields__"):
        return [
            Field(
                name,
                field_info.rebuild_annotation(),
                default_factory=field_info.default_factory,
                json_name=_get_alias(field_info) or name,
            )
            for name, field_info in cls.__pydantic_fields__.items()
        ]
    return [_apply_field_info(field) for field in _read_declared_fields(cls, get_class_hints(hint))]


def get_extra_items(cls: Any) -> Any:
    """The `extra_items` type of a TypedDict or its bases. NODEFAULT if it accepts no extra items."""
    if not is_typed_dict(cls) or getattr(cls, "__closed__", False):
        return NODEFAULT
    extra_items = getattr(cls, "__extra_items__", typing.NoExtraItems)
    if extra_items in (typing.Never, typing.NoReturn):
        return NODEFAULT
    if extra_items is not typing.NoExtraItems:
        return evaluate_hint(extra_items, cls)
    inherited = (get_extra_items(get_base_type(base)) for base in types.get_original_bases(cls))
    return next((hint for hint in inherited if hint is not NODEFAULT), NODEFAULT)


def _read_declared_fields(cls: Any, hints: dict[str, Any]) -> Iterator[Field]:
    if issubclass(cls, msgspec.Struct):
        for field_info in msgspec.structs.fields(cls):
            factory = None if field_info.default_factory is NODEFAULT else field_info.default_factory
            yield Field(
                field_info.name, hints[field_info.name], field_info.default, factory, json_name=field_info.encode_name
            )
    elif is_typed_dict(cls):
        for name, hint in hints.items():
            yield Field(name, hint, is_optional_key=_is_optional_key(hint, name in cls.__optional_keys__))
    elif is_named_tuple(cls):
        for name in cls._fields:
            yield Field(name, hints.get(name, Any), cls._field_defaults.get(name, NODEFAULT))
    elif attrs.has(cls):
        yield from _read_attrs_fields(cls, hints)
    else:
        yield from _read_dataclass_fields(cls, hints)


def _read_attrs_fields(cls: Any, hints: dict[str, Any]) -> Iterator[Field]:
    for attribute in attrs.fields(cls):
        if attribute.init:
            factory = getattr(attribute.default, "factory", None)
            default = NODEFAULT if factory or attribute.default is attrs.NOTHING else attribute.default
            hint = hints.get(attribute.name, attribute.type or Any)
            yield Field(attribute.name, hint, default, factory, init_name=attribute.alias)


def _read_dataclass_fields(cls: Any, hints: dict[str, Any]) -> Iterator[Field]:
    for name, field in cls.__dataclass_fields__.items():  # unlike dataclasses.fields, this includes each InitVar
        hint = hints[name]
        if field.init and get_base_type(hint) is not typing.ClassVar:
            yield Field(
                name,
                hint.type if isinstance(hint, dataclasses.InitVar) else hint,
                NODEFAULT if field.default is dataclasses.MISSING else field.default,
                None if field.default_factory is dataclasses.MISSING else field.default_factory,
                is_init_only=isinstance(hint, dataclasses.InitVar),
            )


def _is_optional_key(hint: Any, default: bool) -> bool:
    """`__optional_keys__` misses Required and NotRequired in string annotations."""
    origin = typing.get_origin(hint)
    if origin in (Annotated, typing.ReadOnly):
        return _is_optional_key(typing.get_args(hint)[0], default)
    return origin is typing.NotRequired or (default and origin is not typing.Required)


def _apply_field_info(field: Field) -> Field:
    """Apply the alias and the default of each `pydantic.Field`, given as metadata or as the default."""
    if is_field_info(field.default):
        field = attrs.evolve(field, hint=Annotated[field.hint, field.default], default=NODEFAULT, get_default=None)
    for field_info in filter(is_field_info, _get_outer_metadata(field.hint)):
        if field_info.validate_default:
            raise TypeError("Field(validate_default=True) is supported only in a pydantic model")
        if field_info.validation_alias is not None:
            if (alias := _get_alias(field_info)) is None:
                raise TypeError("an AliasPath has no JSON schema")
            field = attrs.evolve(field, json_name=alias)
        if field.is_required and not field_info.is_required():
            field = attrs.evolve(
                field,
                default=NODEFAULT if field_info.default_factory else field_info.default,
                default_factory=field_info.default_factory,
                get_default=_create_default_getter(field_info),
            )
    return field


def _create_default_getter(field_info: pydantic.fields.FieldInfo) -> Callable[[dict[str, Any]], Any]:
    return lambda values: field_info.get_default(call_default_factory=True, validated_data=values)


def _get_outer_metadata(hint: Any) -> list[Any]:
    origin = typing.get_origin(hint)
    if is_alias(hint):
        return _get_outer_metadata(expand_alias(hint))
    if origin in (Annotated, typing.Required, typing.NotRequired, typing.ReadOnly, typing.Final):
        inner, *metadata = typing.get_args(hint)
        return [*_get_outer_metadata(inner), *metadata]
    return []


def _get_alias(field_info: pydantic.fields.FieldInfo) -> str | None:
    """The alias that pydantic publishes in a schema: the first that is a single key."""
    for choice in getattr(field_info.validation_alias, "choices", [field_info.validation_alias]):
        key, *rest = getattr(choice, "path", [choice])
        if isinstance(key, str) and not rest:
            return key
    return None
