"""The metadata of `Annotated[...]`: documentation, and the constraints of the annotated_types package."""

import annotationlib
import datetime
import operator
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Sized
from decimal import Decimal
from fractions import Fraction
from typing import Any

import attrs
import msgspec
lazy import annotated_types
lazy import pydantic

from ...hints import get_base_type, list_union_members
from .fields import is_field_info

_NUMBER_TYPES = (int, float, Decimal)
_ORDERED_TYPES = (*_NUMBER_TYPES, str, datetime.date, datetime.time, datetime.timedelta)
_BOUNDS = {
    "gt": (operator.gt, ">", "exclusiveMinimum"),
    "ge": (operator.ge, ">=", "minimum"),
    "lt": (operator.lt, "<", "exclusiveMaximum"),
    "le": (operator.le, "<=", "maximum"),
}
_META_CONSTRAINT_NAMES = (*_BOUNDS, "multiple_of", "pattern", "min_length", "max_length", "tz")


@attrs.frozen
class Constraint:
    is_satisfied: Callable[[Any], object]
    expected: str
    supported_types: tuple[type, ...] = (object,)
    keywords: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """The JSON Schema keywords that state the constraint, by JSON type."""


def flatten_metadata(metadata: Iterable[Any]) -> Iterator[Any]:
    """Expand groups such as `Interval` and `pydantic.Field` into single constraints and documentation."""
    for item in metadata:
        if isinstance(item, annotationlib.ForwardRef):  # it may be a constraint, so it cannot be ignored
            yield from flatten_metadata([item.evaluate()])
        elif is_field_info(item):
            yield from flatten_metadata(item.metadata)
            if item.discriminator is not None:
                is_name = isinstance(item.discriminator, str)
                yield pydantic.Discriminator(item.discriminator) if is_name else item.discriminator
            extra = item.json_schema_extra if isinstance(item.json_schema_extra, dict) else None
            yield msgspec.Meta(
                title=item.title, description=item.description, examples=item.examples, extra_json_schema=extra
            )
        elif type(item).__module__.startswith("pydantic.v1"):
            raise TypeError("pydantic.v1 is not supported")
        elif isinstance(item, type) and item.__module__ == "annotated_types":
            raise TypeError(f"{item.__name__} needs an argument")
        elif getattr(item, "__is_annotated_types_grouped_metadata__", False):
            yield from flatten_metadata(item)
        elif typing.get_origin(item) is typing.Unpack:
            yield from flatten_metadata(typing.get_args(item))
        elif isinstance(getattr(item, "documentation", None), str):
            yield msgspec.Meta(description=item.documentation)
        else:
            yield item


def is_msgspec_constraint(item: object) -> bool:
    return isinstance(item, msgspec.Meta) and any(getattr(item, name) is not None for name in _META_CONSTRAINT_NAMES)


def is_annotated_constraint(item: object) -> bool:
    return (
        "annotated_types" in sys.modules
        and isinstance(item, annotated_types.BaseMetadata | annotated_types.Predicate | annotated_types.Not)
        and not isinstance(item, annotated_types.Unit)
    )


def read_constraint(item: Any, hint: Any) -> Constraint:
    """Raises TypeError if the constraint is unknown, or does not apply to the type `hint`."""
    constraint = _create_constraint(item)
    for option in map(get_base_type, list_union_members(hint)):
        is_concrete = isinstance(option, type) and option not in (Any, object, type(None))
        if is_concrete and not issubclass(option, constraint.supported_types):
            raise TypeError(f"{type(item).__name__} does not apply to {option.__name__}")
    return constraint


def add_keywords(schema: dict[str, Any], constraint: Constraint) -> None:
    for option in schema.get("anyOf", ()):
        add_keywords(option, constraint)
    json_type = schema.get("type")
    if schema.get("format") != "decimal" and "contentEncoding" not in schema:
        schema |= constraint.keywords.get("number" if json_type == "integer" else str(json_type), {})


def _create_constraint(item: Any) -> Constraint:
    match item:
        case (
            annotated_types.Gt(bound)
            | annotated_types.Ge(bound)
            | annotated_types.Lt(bound)
            | annotated_types.Le(bound)
        ):
            compare, symbol, keyword = next(entry for name, entry in _BOUNDS.items() if hasattr(item, name))
            return _create_bound(bound, compare, symbol, keyword)
        case annotated_types.MultipleOf(factor):
            divisor = Fraction(str(factor))  # from the decimal digits, so that 0.3 is a multiple of 0.1
            return Constraint(
                lambda value: Fraction(str(value)) % divisor == 0,
                f"a multiple of {factor}",
                _NUMBER_TYPES,
                {"number": {"multipleOf": _convert_to_json_number(factor)}},
            )
        case annotated_types.MinLen(length):
            keywords = _create_length_keywords("min", length)
            return Constraint(lambda value: len(value) >= length, f"a length >= {length}", (Sized,), keywords)
        case annotated_types.MaxLen(length):
            keywords = _create_length_keywords("max", length)
            return Constraint(lambda value: len(value) <= length, f"a length <= {length}", (Sized,), keywords)
        case annotated_types.Predicate(function):
            return Constraint(function, f"a value that satisfies {getattr(function, '__name__', 'its predicate')}")
        case annotated_types.Not(function):
            return Constraint(item, f"a value that does not satisfy {getattr(function, '__name__', 'its predicate')}")
        case annotated_types.Timezone(zone) if zone is None or zone is ...:
            return Constraint(
                lambda value: (value.tzinfo is None) == (zone is None),
                "a value without a UTC offset" if zone is None else "a value with a UTC offset",
                (datetime.datetime, datetime.time),
            )
    raise TypeError(f"the constraint {item!r} is not supported")


def _create_bound(bound: Any, compare: Callable[[Any, Any], bool], symbol: str, keyword: str) -> Constraint:
    expected = f"a value {symbol} {bound}"
    if isinstance(bound, _NUMBER_TYPES):
        keywords = {"number": {keyword: _convert_to_json_number(bound)}}

        def is_satisfied(value: Any) -> bool:
            # Decimal("0.1") is less than the float 0.1, so a mixed pair is compared by its decimal digits.
            if isinstance(value, Decimal) or isinstance(bound, Decimal):
                return not Decimal(str(value)).is_nan() and compare(Decimal(str(value)), Decimal(str(bound)))
            return compare(value, bound)

        return Constraint(is_satisfied, expected, _NUMBER_TYPES, keywords)
    if isinstance(bound, _ORDERED_TYPES):
        return Constraint(lambda value: compare(value, bound), expected, (type(bound),))
    raise TypeError(f"the bound {bound!r} is not a number, string, date, time or duration")


def _convert_to_json_number(number: Any) -> float:
    return number if isinstance(number, int) else float(number)


def _create_length_keywords(prefix: str, length: int) -> dict[str, dict[str, Any]]:
    suffixes = {"string": "Length", "array": "Items", "object": "Properties"}
    return {json_type: {prefix + suffix: length} for json_type, suffix in suffixes.items()}
