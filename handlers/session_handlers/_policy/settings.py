"""Validates the types of a policy's settings, whether they come from Python or from a file."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from attrs import fields_dict

from .errors import PolicyError, build_unknown_name_error


def validate_list[T](key: str, value: Iterable[T], item_type: type | None = None) -> list[T]:
    """Return the setting `key` as a list. A string is rejected, because it would be iterated by character."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"`{key}` must be a list. Write {key} = [...].", about=key)
    items = list(value)
    if item_type and not all(isinstance(item, item_type) for item in items):
        raise PolicyError(f"each item of `{key}` must be a string.", about=key)
    return items


def validate_keys(table: Iterable[str], known_keys: Collection[str]) -> None:
    for key in table:
        if key not in known_keys:
            raise build_unknown_name_error("a valid key", key, known_keys)


def parse_entry(cls: Any, table: object, main_field: str) -> Any:
    """Convert `table` to the attrs class `cls`. It may be an instance, the value of `main_field`, or a mapping."""
    if isinstance(table, cls):
        return table
    if isinstance(table, str):
        return cls(table)
    if isinstance(table, Mapping):
        validate_keys(table, fields_dict(cls))
        if main_field in table:
            return cls(**table)
    raise PolicyError(f'write a string such as "Bash(ls)", or a table with the key `{main_field}`.')


def validate_directory(key: str, value: object) -> None:
    if value is not None and (not (isinstance(value, str) and value[:1] == "/") or set(value) & set("*?[")):
        raise PolicyError(f'`{key}` must be a full path, such as "/workspace".', about=key)
