"""Validates a tool's input against a JSON Schema that was supplied, not generated. Imported only when one is."""

import difflib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from .formats import create_format_checker
from .keywords import KEYWORD_CHECKS
from .schemas import Schema

MAX_INPUT_DEPTH = 64

_DRAFTS = (jsonschema.Draft4Validator, jsonschema.Draft7Validator, jsonschema.Draft202012Validator)
_DEPENDENT_KEYWORDS = {"then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"}
_CONSTRAINT_KEYWORDS = {keyword for draft in _DRAFTS for keyword in draft.VALIDATORS} - _DEPENDENT_KEYWORDS
_KEYWORDS_WITHOUT_VALUES = ("required", "additionalProperties", "unevaluatedProperties", "dependentRequired")


class SchemaValidator:
    """Raises ValueError for a schema that is invalid or refers to another document.

    Args:
        schema: A JSON Schema for an object. The default draft is 2020-12.
        is_only_check: Whether nothing else validates the input. A constraint that would be ignored is then an error.
        delegated_formats: Formats that another validator checks by its own rules.
    """

    def __init__(self, schema: object, *, is_only_check: bool, delegated_formats: frozenset[str] = frozenset()) -> None:
        self.schema = _copy_schema(schema)
        draft: Any = jsonschema.Draft202012Validator
        if "$schema" in self.schema:
            draft = jsonschema.validators.validator_for({"$schema": str(self.schema["$schema"])}, default=None)  # type: ignore[arg-type]
            if draft in (None, jsonschema.Draft3Validator):
                raise ValueError("`$schema` must name draft 4, 6, 7, 2019-09 or 2020-12")
        self._draft = draft
        # With `$schema`, jsonschema would return to its own keyword checks at each `$ref` to the root.
        self._root = {keyword: value for keyword, value in self.schema.items() if keyword != "$schema"}
        self._format_checker = create_format_checker(delegated_formats)
        registry: referencing.Registry[Any] = referencing.Registry()  # the default one fetches URLs
        self._validator = jsonschema.validators.extend(draft, KEYWORD_CHECKS)(  # type: ignore[no-untyped-call]
            self._root, registry=registry, format_checker=self._format_checker
        )
        self._specification = referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA))
        self._resolvers: dict[int, Any] = {}
        self._ref_targets: dict[int, Any] = {}
        self._subschemas: list[Schema] = []
        self._check_syntax(self._root)
        self._index_schema(self._root, registry.resolver_with_root(self._specification.create_resource(self._root)))
        for subschema in self._subschemas:
            list(self._iter_applied_schemas(subschema, lambda _: True))  # raises for a cycle
            if is_only_check:
                self._reject_ignored_keywords(subschema)
        self._defaults = {id(subschema): dict(self._iter_defaults(subschema)) for subschema in self._subschemas}
        possible_schemas = list(self._iter_applied_schemas(self._root, lambda _: True))
        self.property_names = list({name: None for part in possible_schemas for name in part.get("properties", ())})
        self.guaranteed_names = {
            name for part in possible_schemas for name in (*part.get("required", ()), *self._defaults[id(part)])
        }

    def validate_input(self, input: dict[str, Any], *, fill_defaults: bool) -> dict[str, Any]:
        """Return a copy of `input` in which each integer is an `int`. Raises ValueError for invalid input."""
        _check_depth(input)
        self._raise_first_error(input)
        return self.normalize_input(input, fill_defaults=fill_defaults)

    def normalize_input(self, input: dict[str, Any], *, fill_defaults: bool) -> dict[str, Any]:
        """`validate_input` for input that is known to be valid."""
        normalized: dict[str, Any] = self._normalize_value(input, [self._root], fill_defaults, 0)
        # Defaults can conflict with the given fields, as with `oneOf` or `maxProperties`.
        if normalized != input and not self._validator.is_valid(normalized):
            normalized = self._normalize_value(input, [self._root], False, 0)
        return normalized

    def _raise_first_error(self, input: dict[str, Any]) -> None:
        """Most of jsonschema's messages quote the value, which must stay out of errors."""
        error = jsonschema.exceptions.best_match(itertools.islice(self._validator.iter_errors(input), 10))
        if error is None:
            return
        expected = f"Expected a value that satisfies {json.dumps({error.validator or 'schema': error.validator_value})}"
        message = error.message if error.validator in _KEYWORDS_WITHOUT_VALUES else expected
        raise ValueError(f"{message[:1000]} - at `{error.json_path[:1000]}`")

    def _normalize_value(self, value: Any, schemas: list[Any], fill_defaults: bool, depth: int) -> Any:
        if not isinstance(value, float | dict | list):
            return value
        if depth > MAX_INPUT_DEPTH:
            raise ValueError("The defaults of the schema are recursive")
        applied = [
            part
            for schema in schemas
            for part in self._iter_applied_schemas(schema, lambda option: self._is_valid(value, option), value)
        ]
        if isinstance(value, float):
            types = [part.get("type", ()) for part in applied]
            expects_integer = any("integer" in names and "number" not in names for names in types)
            return int(value) if expects_integer and value.is_integer() and abs(value) < 2**53 else value

        def normalize_child(key: Any, item: Any) -> Any:
            if isinstance(item, str | int):
                return item
            children = [child for part in applied for child in _list_child_schemas(part, key)]
            return self._normalize_value(item, children, fill_defaults, depth + 1)

        if isinstance(value, list):
            return list(itertools.starmap(normalize_child, enumerate(value)))
        items = dict(value)
        for part in applied if fill_defaults else ():
            for name, default in self._defaults[id(part)].items():
                items.setdefault(name, default)
        return {name: normalize_child(name, item) for name, item in items.items()}

    def _iter_defaults(self, schema: Schema) -> Iterator[tuple[str, Any]]:
        """Yield the defaults of properties, except invalid ones such as null for a string."""
        for name, child in schema.get("properties", {}).items():
            parts = self._iter_applied_schemas(child, lambda _: False)
            owner = next((part for part in parts if "default" in part), None)
            if owner and self._is_valid(owner["default"], child):
                yield name, owner["default"]

    def _iter_applied_schemas(
        self, schema: Any, is_selected: Callable[[Any], bool], value: Any = None, ancestors: tuple[int, ...] = ()
    ) -> Iterator[Schema]:
        """Yield `schema` and the subschemas that apply to the same value. `is_selected` chooses among alternatives."""
        if not isinstance(schema, dict):
            return
        if id(schema) in ancestors:
            raise ValueError("a `$ref` refers to itself")
        yield schema
        parts = [self._ref_targets.get(id(schema)), *schema.get("allOf", ())]
        parts += filter(is_selected, [*schema.get("anyOf", ()), *schema.get("oneOf", ())])
        if "if" in schema and value is not None:
            parts.append(schema.get("then" if is_selected(schema["if"]) else "else"))
        for part in parts:
            yield from self._iter_applied_schemas(part, is_selected, value, (*ancestors, id(schema)))

    def _is_valid(self, value: Any, schema: Any) -> bool:
        return next(self._validator.descend(value, schema, resolver=self._resolvers.get(id(schema))), None) is None

    def _index_schema(self, schema: Any, resolver: Any) -> None:
        """Record each subschema, and resolve each reference now, so that none can fail during a call."""
        if not isinstance(schema, dict) or id(schema) in self._resolvers:
            return
        self._resolvers[id(schema)] = resolver
        self._subschemas.append(schema)
        for child in self._specification.create_resource(schema).subresources():
            if isinstance(child.contents, dict):
                self._index_schema(child.contents, resolver.in_subresource(child))
        for keyword in schema.keys() & {"$ref", "$dynamicRef"}:
            try:
                target = resolver.lookup(schema[keyword])
            except referencing.exceptions.Unresolvable:
                raise ValueError(
                    f"`{keyword}` {schema[keyword]!r} is not in the schema, and no URL is fetched; put it in `$defs`"
                ) from None
            self._ref_targets[id(schema)] = target.contents
            if id(target.contents) not in self._resolvers:
                self._check_syntax(target.contents)  # it may be outside the standard keywords, as in OpenAPI
                self._index_schema(target.contents, target.resolver)

    def _check_syntax(self, schema: Any) -> None:
        try:
            self._draft.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"{error.message[:500]} at `{error.json_path}`") from None

    def _reject_ignored_keywords(self, schema: Schema) -> None:
        if "format" in schema and schema["format"] not in self._format_checker.checkers:
            raise ValueError(
                f"the format {schema['format']!r} cannot be checked; use `pattern`, or one of "
                f"{', '.join(sorted(self._format_checker.checkers))}"
            )
        supported = self._draft.VALIDATORS.keys() | _DEPENDENT_KEYWORDS
        for keyword in schema.keys() - supported - {"$defs", "$id", "definitions", "propertyOrdering"}:
            if keyword in _CONSTRAINT_KEYWORDS:
                raise ValueError(f"`{keyword}` belongs to another draft and would be ignored; set `$schema`")
            cutoff = 0.5 if keyword.startswith(("min", "max")) else 0.8
            if not keyword.startswith("x-") and (matches := difflib.get_close_matches(keyword, supported, 1, cutoff)):
                raise ValueError(f"`{keyword}` is not a keyword; did you mean `{matches[0]}`?")
        ignores_ref_siblings = "dependentRequired" not in supported  # before draft 2019-09
        if ignores_ref_siblings and "$ref" in schema and (siblings := schema.keys() & supported - {"$ref", "type"}):
            raise ValueError(f"this draft ignores `{min(siblings)}` beside `$ref`; combine them with `allOf`")


def _copy_schema(schema: object) -> Schema:
    if not isinstance(schema, Mapping):
        raise ValueError(f"it must be a dict, got {type(schema).__name__}")
    copied: Schema = json.loads(json.dumps(dict(schema), allow_nan=False))
    if copied.setdefault("type", "object") != "object":
        raise ValueError('its `type` must be "object", as the API requires')
    return copied


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_INPUT_DEPTH):
        children = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in children if isinstance(item, dict | list)]):
            return
    raise ValueError(f"The input is nested more than {MAX_INPUT_DEPTH} levels deep")


def _list_child_schemas(schema: Schema, key: str | int) -> list[Any]:
    if isinstance(key, int):
        prefix, rest = schema.get("prefixItems", ()), schema.get("items")
        if isinstance(rest, list):  # before draft 2020-12
            prefix, rest = rest, schema.get("additionalItems")
        return [prefix[key] if key < len(prefix) else rest]
    children = [child for pattern, child in schema.get("patternProperties", {}).items() if re.search(pattern, key)]
    if key in schema.get("properties", ()):
        children.append(schema["properties"][key])
    return children or [schema.get("additionalProperties")]
