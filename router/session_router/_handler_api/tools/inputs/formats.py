"""The `format` checks of a JSON Schema tool. jsonschema accepts any value for a format that it has no package for."""

import datetime
import functools
import re
import urllib.parse
from collections.abc import Callable
from typing import Any

import jsonschema
import msgspec

_UNCONSTRAINED_FORMATS = ("binary", "double", "float", "password", "path")
_URI_REFERENCE = re.compile(r"(?:[-\w.~:/?#\[\]@!$&'()*+,;=]|%[0-9A-Fa-f]{2})*", re.ASCII)
_HOSTNAME = re.compile(r"(?=.{1,253}\Z)(?:(?!-)[-0-9A-Za-z]{1,63}(?<!-)(?:\.|\Z))+")
_EMAIL = re.compile(r'(?:[^\s@<>,;"]+|"[^"\r\n]*")@[^\s@<>,;]+')
_DATE_TIME = re.compile(r"\d{4}-\d\d-\d\d[Tt]\d\d:\d\d:\d\d(?:\.\d+)?(?:[Zz]|[+-]\d\d:\d\d)", re.ASCII)
_DURATION = re.compile(
    r"P(?:\d+W|(?=.)(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?=.)(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?)", re.ASCII
)


def _is_date_time(text: str) -> object:
    return _DATE_TIME.fullmatch(text) and datetime.datetime.fromisoformat(text.upper())


_STRING_CHECKS: dict[str, Callable[[str], object]] = {
    "byte": lambda text: msgspec.convert(text, bytes) is not None,
    "date-time": _is_date_time,
    "duration": _DURATION.fullmatch,
    "email": _EMAIL.fullmatch,
    "hostname": _HOSTNAME.fullmatch,
    "time": lambda text: _is_date_time(f"2000-01-01T{text}"),
    "uri": lambda text: _URI_REFERENCE.fullmatch(text) and urllib.parse.urlsplit(text).scheme,
    "uri-reference": _URI_REFERENCE.fullmatch,
}


def create_format_checker(excluded_formats: frozenset[str] = frozenset()) -> jsonschema.FormatChecker:
    checker = jsonschema.FormatChecker(formats=())
    checker.checkers.update(jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers)
    for name, check in _STRING_CHECKS.items():
        checker.checks(name, ValueError)(functools.partial(_check_string, check))
    for bits in (8, 16, 32, 64):
        checker.checks(f"int{bits}")(functools.partial(_check_range, -(2 ** (bits - 1)), 2 ** (bits - 1)))
        checker.checks(f"uint{bits}")(functools.partial(_check_range, 0, 2**bits))
    for name in (*_UNCONSTRAINED_FORMATS, *excluded_formats):
        checker.checks(name)(lambda value: True)
    return checker


def _check_string(check: Callable[[str], object], value: Any) -> bool:
    return not isinstance(value, str) or bool(check(value))


def _check_range(start: int, stop: int, value: Any) -> bool:
    return not isinstance(value, int | float) or start <= value < stop
