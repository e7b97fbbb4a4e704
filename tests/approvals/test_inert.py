"""Escaping and truncating text that an agent wrote."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from session_handlers.inert import fields, shortened, visible


@pytest.mark.parametrize("code_point", [0, 10, 13, 0x1B, 0x9B, 0xA0, 0x200B, 0x202E, 0x27E8, 0x3164, 0xD800, 0xE0041])
def test_invisible_characters_are_escaped(code_point):
    assert visible(f"a{chr(code_point)}b") == f"a⟨U+{code_point:04X}⟩b"


def test_printable_text_is_unchanged():
    text = "grep 'naïve 日本語 🙂' \\\n\t<in >out"
    assert visible(text, multiline=True) == text


@given(st.text())
def test_escaped_text_is_always_printable(text):
    assert visible(text).isprintable()


def test_distinct_values_are_formatted_differently():
    values = [5, "5", '"5"', None, "null", "", "a", "a ", ["a"], '[\n  "a"\n]', "\x1b", "⟨U+001B⟩", "[" * 100_000]
    assert len({fields({"x": value})[0] for value in values}) == len(values)


def test_truncated_text_reports_the_omitted_character_count():
    assert shortened("abc", 3) == "abc"
    assert shortened("abcde", 3) == "abc… [2 more characters not shown]"
