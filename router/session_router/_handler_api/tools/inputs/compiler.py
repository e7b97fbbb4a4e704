"""Compiles type hints into types that msgspec can convert without ignoring any part of the hint.

msgspec ignores unknown fields in most record classes, and all metadata except its own. Each such part of a hint is
replaced with an `Adapter`, which msgspec treats as a custom type and passes to this module's hooks.
"""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import pathlib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import NODEFAULT, UNSET

from ...._core.calls import Call
from ...context import Context
from ...hints import (
    expand_alias,
    get_base_type,
    get_signature,
    get_type_arguments,
    is_alias,
    list_union_members,
    substitute_type_arguments,
)
from .constraints import add_keywords, flatten_metadata, is_annotated_constraint, is_msgspec_constraint, read_constraint
from .defaults import OMITTED, JsonDumper
from .fields import Field, get_extra_items, is_named_tuple, is_record, is_typed_dict, read_fields
from .pydantic_types import PydanticValidator, requires_pydantic
from .schemas import Schema, create_ref_template, join_union_errors, merge_definitions

type Converter = Callable[[Any], Any]
type KeyForm = typing.Literal["given", "minimal"]
"""Which fields of a dataclass a business key has: those in the input, or those that differ from their defaults."""

_QUALIFIERS = (typing.Required, typing.NotRequired, typing.ReadOnly, typing.Final)


class Adapter(type):
    """A placeholder class whose values come from `convert`, which raises ValueError for invalid input."""

    convert: Converter
    schema: Schema

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks the result of dec_hook against the class


def convert_value(value: Any, compiled: Any) -> Any:
    return msgspec.convert(value, compiled, dec_hook=_convert_custom_type, str_keys=True)


class Compiler:
    """Compiles the hints of one tool. Raises TypeError or NameError for a hint that cannot be enforced."""

    def __init__(self, *, key_form: KeyForm | None = None) -> None:
        self._key_form = key_form
        self.definitions: dict[str, Schema] = {}
        self._named_adapters: dict[Any, Adapter] = {}
        self._expanding_aliases: list[Any] = []

    def compile_hint(self, hint: Any) -> Any:
        base = get_base_type(hint)
        arguments = typing.get_args(hint)
        if is_alias(hint):
            return self._compile_alias(hint)
        if base is Annotated:
            return self._compile_annotated(hint)
        if base is typing.Union:
            return self._compile_union(arguments)
        if base in _QUALIFIERS:
            return self.compile_hint(arguments[0] if arguments else Any)
        if isinstance(hint, typing.NewType):
            return self.compile_hint(hint.__supertype__)
        if isinstance(hint, typing.TypeVar):
            return self._compile_union(hint.__constraints__ or [hint.__bound__ or Any])
        if base in (Call, Context):
            raise TypeError(f"{base.__name__} must be a parameter of its own, so that the model cannot supply it")
        if requires_pydantic(base):
            return self._compile_pydantic(hint)
        if is_record(base):
            return self._named_adapters.get(hint) or self._compile_record(hint)
        if isinstance(hint, type) and issubclass(hint, pathlib.PurePath):
            return _create_adapter(lambda value: hint(msgspec.convert(value, str)), {"type": "string"})
        if hint is object:
            return Any
        if hint is typing.LiteralString:
            return str
        if arguments and isinstance(base, type):
            return self._compile_container(base, arguments)
        return hint

    def compile_fields(
        self, fields: Sequence[Field], hints: Sequence[Any], *, is_array: bool = False
    ) -> tuple[Converter, Schema]:
        """Return a converter to a dict keyed by `init_name`, and its schema. `hints` are the fields' compiled hints."""
        specifications = [
            (f"field_{index}", hint, msgspec.field(name=field.json_name, default=_get_struct_default(field)))
            for index, (field, hint) in enumerate(zip(fields, hints, strict=True))
        ]
        struct = msgspec.defstruct(
            "_Fields", specifications, kw_only=True, forbid_unknown_fields=True, array_like=is_array
        )
        schema = self.generate_schema(struct)
        for index, field in enumerate(fields):
            if (default := _dump_default(field)) is not OMITTED:
                field_schema = schema["prefixItems"][index] if is_array else schema["properties"][field.json_name]
                field_schema["default"] = default

        def convert_fields(value: Any) -> dict[str, Any]:
            values = {}
            for field, item in zip(fields, msgspec.structs.astuple(convert_value(value, struct)), strict=True):
                if item is not UNSET:
                    values[field.init_name] = item
                elif field.get_default:
                    values[field.init_name] = field.get_default(values)
            return values

        return convert_fields, schema

    def generate_schema(self, compiled: Any) -> Schema:
        [schema], new_definitions = msgspec.json.schema_components(
            [compiled], schema_hook=_get_custom_schema, ref_template=create_ref_template("name")
        )
        if msgspec.inspect.is_struct_type(compiled):
            schema = new_definitions.pop(compiled.__name__)
            del schema["title"]
        return merge_definitions(schema, new_definitions, self.definitions)

    def _compile_alias(self, hint: Any) -> Any:
        if hint in self._named_adapters:
            return self._named_adapters[hint]
        if hint in self._expanding_aliases:  # recursive, so its schema needs a name
            adapter, name = self._declare_definition(hint)
            compiled = self.compile_hint(expand_alias(hint))
            adapter.convert = lambda value: convert_value(value, compiled)
            self.definitions[name] = self.generate_schema(compiled)
            return adapter
        self._expanding_aliases.append(hint)
        compiled = self.compile_hint(expand_alias(hint))
        self._expanding_aliases.pop()
        return self._named_adapters.get(hint, compiled)

    def _compile_annotated(self, hint: Any) -> Any:
        inner = hint.__origin__
        metadata = list(flatten_metadata(hint.__metadata__))
        msgspec_metadata = [item for item in metadata if isinstance(item, msgspec.Meta)]
        if get_base_type(inner) in _QUALIFIERS:
            return self.compile_hint(Annotated[typing.get_args(inner)[0], *hint.__metadata__])
        constraints = list(filter(is_annotated_constraint, metadata))
        has_pydantic_type = any(requires_pydantic(get_base_type(option)) for option in list_union_members(inner))
        if any(map(requires_pydantic, metadata)) or (constraints and has_pydantic_type):
            enforced_metadata = [
                item for item in metadata if item not in msgspec_metadata or is_msgspec_constraint(item)
            ]
            compiled = self._compile_pydantic(Annotated[inner, *enforced_metadata])
            return _add_metadata(compiled, msgspec_metadata)
        compiled = _add_metadata(self.compile_hint(inner), msgspec_metadata)
        return self._compile_constraints(compiled, inner, constraints) if constraints else compiled

    def _compile_constraints(self, compiled: Any, hint: Any, metadata: list[Any]) -> Adapter:
        constraints = [read_constraint(item, hint) for item in metadata]
        schema = self.generate_schema(compiled)
        for constraint in constraints:
            add_keywords(schema, constraint)

        def convert_constrained(value: Any) -> Any:
            value = convert_value(value, compiled)
            for constraint in constraints:
                if value is not None and not constraint.is_satisfied(value):
                    raise ValueError(f"Expected {constraint.expected}")
            return value

        return _create_adapter(convert_constrained, schema)

    def _compile_union(self, hints: Sequence[Any]) -> Any:
        members = [self.compile_hint(hint) for hint in hints if hint is not msgspec.UnsetType]
        union = typing.Union[*members]  # type: ignore[valid-type]
        with contextlib.suppress(TypeError):  # msgspec accepts only the unions that it can resolve by JSON type
            msgspec.inspect.type_info(union)
            return union

        def convert_union(value: Any) -> Any:
            messages = []
            for member in members:
                try:
                    return convert_value(value, member)
                except msgspec.ValidationError as error:
                    messages.append(str(error))
            raise ValueError(join_union_errors(messages))

        return _create_adapter(convert_union, {"anyOf": [self.generate_schema(member) for member in members]})

    def _compile_container(self, base: type, arguments: Sequence[Any]) -> Any:
        compiled = tuple(map(self.compile_hint, arguments))
        if (
            issubclass(base, Mapping)
            and isinstance(compiled[0], Adapter)
            and compiled[0].schema.get("type") == "integer"
        ):
            key_adapter = compiled[0]  # a key is a string in JSON, and msgspec parses it only for its own types
            key_type = _create_adapter(
                lambda key: key_adapter.convert(msgspec.convert(key, int, strict=False)), {"type": "string"}
            )
            compiled = (key_type, *compiled[1:])
        return types.GenericAlias(base, compiled)

    def _compile_pydantic(self, hint: Any) -> Adapter:
        validator = PydanticValidator(hint, self.definitions)
        return _create_adapter(validator.convert_value, validator.schema)

    def _compile_record(self, hint: Any) -> Adapter:
        cls = get_base_type(hint)
        adapter, name = self._declare_definition(hint)
        fields = read_fields(hint)
        if not is_typed_dict(cls):
            try:
                get_signature(cls).bind(**{field.init_name: None for field in fields})
            except TypeError as error:
                raise TypeError(f"{cls.__name__}.__init__ does not take the fields of its class: {error}") from None
        config = getattr(cls, "__struct_config__", None)
        tag_field = config and config.tag_field
        if config and tag_field:
            fields.insert(0, Field(tag_field, typing.Literal[config.tag]))
        is_array = is_named_tuple(cls) or bool(config and config.array_like)
        hints = [self.compile_hint(field.hint) for field in fields]
        convert_fields, schema = self.compile_fields(fields, hints, is_array=is_array)
        if (extra_items := get_extra_items(cls)) is not NODEFAULT:
            extra_type = self.compile_hint(substitute_type_arguments(extra_items, get_type_arguments(hint)))
            convert_fields = _accept_extra_items(convert_fields, fields, extra_type)
            schema["additionalProperties"] = self.generate_schema(extra_type)

        def convert_record(value: Any) -> Any:
            values = convert_fields(value)
            values.pop(tag_field, None)
            if self._key_form and dataclasses.is_dataclass(cls):
                if self._key_form == "minimal":
                    values = _remove_defaults(values, fields)
                # Stored key hashes omit the defaults that msgspec, unlike __init__, leaves as class attributes.
                with contextlib.suppress(TypeError, msgspec.ValidationError):
                    return msgspec.convert(values, hint)
            return cls(**values)

        adapter.convert = convert_record
        self.definitions[name] = {"title": cls.__name__} | _describe_class(cls) | schema
        return adapter

    def _declare_definition(self, hint: Any) -> tuple[Adapter, str]:
        """Reserve a name in `$defs` before the type is compiled, so that the type can refer to itself."""
        base_name = get_base_type(hint).__name__
        names = itertools.chain([base_name], (f"{base_name}{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self.definitions)
        self.definitions[name] = {}
        self._named_adapters[hint] = _create_adapter(NotImplemented, {"$ref": f"#/$defs/{name}"})
        return self._named_adapters[hint], name


def _create_adapter(convert: Converter, schema: Schema) -> Adapter:
    return Adapter("Adapter", (), {"convert": staticmethod(convert), "schema": schema})


def _convert_custom_type(cls: type, value: Any) -> Any:
    if not isinstance(cls, Adapter):
        return value  # msgspec reports the mismatch
    try:
        return cls.convert(value)
    except msgspec.ValidationError as error:  # msgspec appends the outer path only to other errors
        raise ValueError(str(error)) from None


def _get_custom_schema(cls: type) -> Schema:
    if not isinstance(cls, Adapter):
        raise TypeError(f"{getattr(cls, '__name__', cls)} has no JSON schema")
    return copy.deepcopy(cls.schema) or {"title": "Any"}  # msgspec treats an empty schema as a missing one


def _add_metadata(compiled: Any, metadata: Sequence[msgspec.Meta]) -> Any:
    return Annotated[compiled, *metadata] if metadata else compiled


def _get_struct_default(field: Field) -> Any:
    return NODEFAULT if field.is_required else UNSET


def _dump_default(field: Field) -> Any:
    is_empty_container = field.default_factory in (list, dict, set, tuple)
    return JsonDumper().dump_value(
        field.default_factory() if field.default_factory and is_empty_container else field.default
    )


def _remove_defaults(values: dict[str, Any], fields: Sequence[Field]) -> dict[str, Any]:
    defaults = {field.init_name: field.default for field in fields}
    return {
        name: value
        for name, value in values.items()
        if value != defaults[name] or isinstance(value, bool) != isinstance(defaults[name], bool)
    }


def _accept_extra_items(convert_fields: Converter, fields: Sequence[Field], extra_type: Any) -> Converter:
    json_names = {field.json_name for field in fields}
    init_names = {field.init_name for field in fields}
    extras_type = types.GenericAlias(dict, (str, extra_type))

    def convert_with_extras(value: Any) -> Any:
        items = msgspec.convert(value, dict)
        declared = {key: item for key, item in items.items() if key in json_names}
        extras = {key: item for key, item in items.items() if key not in json_names}
        if shadowing_keys := extras.keys() & init_names:  # it would bypass the type of the aliased field
            raise ValueError(f"Object contains unknown field `{min(shadowing_keys)}`")
        return convert_fields(declared) | convert_value(extras, extras_type)

    return convert_with_extras


def _describe_class(cls: type) -> Schema:
    docstring = inspect.cleandoc(cls.__doc__ or "")
    is_generated = docstring.startswith(f"{cls.__name__}(") and docstring.endswith(")")
    return {"description": docstring} if docstring and not is_generated else {}
