"""Formatting of the input that a request displays."""

import pytest

from session_handlers.inert import fields, visible

from ..session.support import build_custom_call, get_content_text


def format_value(value):
    return fields({"value": value})[0][1]


@pytest.mark.parametrize("text", ['    if x:\n        print("a\\n")', "\tone\n\ttwo\n", "one\ntwo "])
def test_indented_lines_are_displayed_unchanged(text):
    assert format_value(text) == text


def test_nested_strings_are_displayed_line_by_line():
    assert format_value([{"old": '  a = "1"\n  b', "key\n": "c\\n"}]).splitlines() == [
        "[",
        "  {",
        '    "old": """',
        '    │   a = "1"',
        "    │   b",
        '    """,',
        '    "key\\n": "c\\\\n"',
        "  }",
        "]",
    ]


def test_text_that_is_valid_json_is_displayed_line_by_line():
    assert format_value('{\n  "a": 1\n}') == '"""\n│ {\n│   "a": 1\n│ }\n"""'


@pytest.mark.parametrize("value", [["a\nb"], {"a": "b\nc", "d": 1}, "5\n", "\n", ["a\n", "b\n"], [1]])
def test_text_cannot_imitate_a_formatted_value(value):
    assert format_value(format_value(value)) != format_value(value)


def test_non_joiner_is_kept_only_between_arabic_letters():
    assert visible("می\u200cروم") == "می\u200cروم"
    assert visible("r\u200cm م\u200c") == "r⟨U+200C⟩m م⟨U+200C⟩"


@pytest.mark.anyio
async def test_request_displays_defaults_and_survives_a_restart(approval_harness):
    router = approval_harness.create_router()

    @router.tool
    async def refund(order: str, cents: int = 500) -> str:
        """Refund an order."""
        return f"Refunded {cents}"

    async with approval_harness.attach_router(router):
        call, request = await approval_harness.create_request(build_custom_call("refund", input={"order": "A1"}))
        assert request.input == {"order": "A1", "cents": 500}
    async with approval_harness.attach_router(
        approval_harness.create_router()
    ):  # without the tool, so without its defaults
        assert await approval_harness.inbox.pending() == [request]
    async with approval_harness.attach_router(router):
        await approval_harness.inbox.allow(request.id, by="ana")
        assert get_content_text(await approval_harness.sim.until(lambda: call.result, timeout=30)) == "Refunded 500"
