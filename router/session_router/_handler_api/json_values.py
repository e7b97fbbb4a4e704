"""JSON encoding of the types that msgspec does not support."""

import json
import os
import sys
from collections import UserString
from collections.abc import Collection, Mapping
from typing import Any, TypeIs

import msgspec
lazy import pydantic

_STRING_TYPE_MODULES = ("fractions", "ipaddress", "zoneinfo")


def is_pydantic_model(value: object) -> TypeIs[pydantic.BaseModel]:
    return "pydantic" in sys.modules and isinstance(value, pydantic.BaseModel)


def is_secret(value: object) -> bool:
    return hasattr(value, "get_secret_value")


def get_package_name(value: object) -> str:
    """Return the top-level package of the value's class, to identify a library without importing it."""
    return type(value).__module__.partition(".")[0]


def convert_to_builtin(value: Any) -> Any:
    """msgspec's `enc_hook`. Raises TypeError if `value` is not JSON serializable."""
    if isinstance(value, str):
        return str.__str__(value)
    for number_type in (int, float):
        if isinstance(value, number_type):
            return number_type(value)
    if is_pydantic_model(value):
        return value.model_dump(mode="json")
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    package_name = get_package_name(value)
    if isinstance(value, UserString) or package_name in _STRING_TYPE_MODULES:
        return str(value)
    if package_name == "pydantic" and is_secret(value):
        return str(value)  # str() masks the secret
    if "pydantic" in sys.modules and hasattr(value, "__get_pydantic_core_schema__"):
        return pydantic.TypeAdapter(type(value)).dump_python(value, mode="json")
    if package_name == "numpy":
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and package_name in ("builtins", "collections", "array"):
        return list(value)
    raise TypeError(f"A value of type {type(value).__name__} has no JSON form.")


def encode_json(value: object) -> str:
    try:
        return msgspec.json.encode(value, enc_hook=convert_to_builtin).decode()
    except TypeError, UnicodeEncodeError:  # msgspec rejects lone surrogates, and None or bool as a key
        builtins = msgspec.to_builtins(value, enc_hook=convert_to_builtin)
        return json.dumps(builtins, ensure_ascii=False, separators=(",", ":"))
