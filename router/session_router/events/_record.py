"""The base class of events and of their nested objects."""

from typing import Any, dataclass_transform

import msgspec


class RecordMeta(msgspec.StructMeta):
    def __new__(mcls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        return super().__new__(mcls, name, bases, namespace, kw_only=True, **options)  # msgspec does not inherit it


class TaggedRecordMeta(RecordMeta):
    """Makes a class's `type` attribute its tag, so that one pass over the JSON selects the class and decodes it."""

    def __new__(mcls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        return super().__new__(mcls, name, bases, namespace, tag=namespace.get("type") or None, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record(msgspec.Struct, frozen=True, gc=False, metaclass=RecordMeta):
    """A frozen value with keyword-only fields. Decoded JSON has no cycle, so the garbage collector can skip it."""
