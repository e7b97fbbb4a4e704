"""Converts messages and tool results to the API's content blocks."""

import base64
import io
import itertools
import os
import pathlib
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from ..errors import LimitError
from ..events import Block
from .json_values import encode_json, get_package_name, is_pydantic_model

type Content = str | Block | Mapping[str, Any]
type JsonObject = dict[str, Any]

MAX_ITERATOR_ITEMS = 1_000_000

# By block type: the required fields with their types, and the optional fields.
_BLOCK_FIELDS: dict[str, tuple[dict[str, type], set[str]]] = {
    "text": ({"text": str}, {"citations"}),
    "image": ({"source": Mapping}, {"transformations"}),
    "document": ({"source": Mapping}, {"title", "context", "citations"}),
    "search_result": ({"source": str, "title": str, "content": Iterable}, {"citations"}),
    "tool_reference": ({"tool_name": str}, set()),
    "browser_state": ({"tabs": Iterable}, {"state_changes"}),
}
_SOURCE_TYPES = ("base64", "url", "file", "text", "content")


def sanitize_text(text: str) -> str:
    """Return a plain `str` that encodes as UTF-8, replacing lone surrogates such as those of a non-UTF-8 file name."""
    text = str.__str__(text)
    return text if text.isascii() else text.encode(errors="replace").decode()


def build_blocks(content: Iterable[Content]) -> list[JsonObject]:
    """Convert `content` to blocks, omitting blank text blocks, which the server rejects."""
    all_blocks = [_build_block(part) for part in content]
    return [block for block in all_blocks if block.get("type") != "text" or (block.get("text") or "").strip()]


def build_result_blocks(value: object) -> list[JsonObject]:
    """Convert a tool's return value to blocks.

    Raises:
        TypeError: `value` is not JSON serializable.
        LimitError: `value` is an iterator of more than `MAX_ITERATOR_ITEMS` items.
    """
    if isinstance(value, Iterator):
        value = list(itertools.islice(value, MAX_ITERATOR_ITEMS + 1))
        if len(value) > MAX_ITERATOR_ITEMS:
            raise LimitError(f"The result is an iterator of more than {MAX_ITERATOR_ITEMS:,} items.")
    parts: list[Content]
    if value is None:
        parts = []
    elif isinstance(value, list | tuple) and _is_block_list(value):
        parts = [part if _has_type_field(part) else _convert_result_part(part) for part in value]
    else:
        parts = [_convert_result_part(value)]
    return build_blocks(parts) or build_blocks(["(no output)"])


def _convert_result_part(value: Any) -> Content:
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, UserString):
        return value.data
    return value if _get_block_type(value) else encode_json(value)


def _has_type_field(value: object) -> bool:
    """In a list of blocks, a mapping with a `type` may be a block type that is newer than this library."""
    return isinstance(value, Mapping) and isinstance(value.get("type"), str)


def _is_block_list(values: Iterable[object]) -> bool:
    """Data rows can resemble text blocks, so text blocks count only if the list contains no data."""
    has_text_block = False
    has_data = False
    for value in values:
        block_type = _get_block_type(value)
        if isinstance(value, Block) or block_type not in (None, "text"):
            return True
        has_text_block |= block_type == "text"
        has_data |= block_type is None and not isinstance(value, str)
    return has_text_block and not has_data


def _get_block_type(value: object) -> str | None:
    """Return the block type whose fields `value` matches exactly, or None if it is ordinary data."""
    if isinstance(value, Block):
        return value.type
    fields = value if isinstance(value, Mapping) else _dump_library_model(value)
    if not fields or not isinstance(block_type := fields.get("type"), str) or block_type not in _BLOCK_FIELDS:
        return None
    required, optional = _BLOCK_FIELDS[block_type]
    if fields.keys() - {"type", "cache_control", *required, *optional}:
        return None
    if not all(isinstance(fields.get(name), expected) for name, expected in required.items()):
        return None
    has_invalid_source = required.get("source") is Mapping and fields["source"].get("type") not in _SOURCE_TYPES
    return None if has_invalid_source else block_type


def _dump_library_model(value: object) -> JsonObject | None:
    """Return the fields of an Anthropic SDK or MCP model in the API's format, or None for any other value."""
    package_name = get_package_name(value)
    if package_name not in ("anthropic", "mcp", "mcp_types") or not is_pydantic_model(value):
        return None
    fields = value.model_dump(mode="json", by_alias=True, exclude_none=True)
    match fields:
        case {"type": "text", "text": text} if package_name != "anthropic":
            return {"type": "text", "text": text}
        case {"type": "image", "data": data, "mimeType": media_type}:
            return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
    return fields


def _build_block(part: Content) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": sanitize_text(part)}
    fields = msgspec.structs.asdict(part) if isinstance(part, Block) else _dump_library_model(part) or part
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"Content must be a str, a Block or a block's dict, not {type(part).__name__}. "
            "For bytes, use Block.image(...) or Block.document(...)."
        )
    block = {name: _convert_field(value) for name, value in fields.items() if value is not None}
    if block.get("type") == "search_result":
        content = block.get("content", ())
        block["content"] = build_blocks([content] if isinstance(content, str | Block | Mapping) else content)
        citations = block.get("citations", False)  # the API requires this field
        block["citations"] = {"enabled": citations} if isinstance(citations, bool) else {"enabled": False} | citations
    return block


def _convert_field(value: Any) -> Any:
    if isinstance(value, str):
        return sanitize_text(value)
    if isinstance(value, Block):
        return _build_block(value)
    if isinstance(value, list | tuple | Iterator):
        return [_convert_field(item) for item in value]
    if not isinstance(value, Mapping):
        return _dump_library_model(value) or value
    data = value.get("data")
    if value.get("type") == "base64" and isinstance(data, os.PathLike | io.IOBase):  # the SDK reads these too
        raw = data.read() if isinstance(data, io.IOBase) else pathlib.Path(data).read_bytes()
        value = {**value, "data": base64.b64encode(raw).decode()}
    return {name: _convert_field(item) for name, item in value.items()}
