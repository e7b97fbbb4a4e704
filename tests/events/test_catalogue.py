"""The event classes, compared with those of the official SDK."""

import copy
import json
import pickle
from datetime import datetime
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import msgspec
import pydantic
import pytest
from anthropic.types.beta.sessions import (
    BetaManagedAgentsStreamSessionEvents,
    BetaManagedAgentsStreamSessionThreadEvents,
)

from session_router import events


def list_union_members(hint):
    if get_origin(hint) is Annotated:
        return list_union_members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [member_type for member in get_args(hint) for member_type in list_union_members(member)]
    return [hint]


def get_model_fields(model):
    model.model_rebuild()
    return {name: field.annotation for name, field in model.model_fields.items()}


def index_by_event_type(union):
    return {get_args(get_model_fields(model)["type"])[0]: model for model in list_union_members(union)}


def generate_samples(hint):
    """Return JSON values of the SDK type `hint` that together cover each of its union members."""
    samples = []
    for member_type in list_union_members(hint):
        if get_origin(member_type) is Literal:
            samples += get_args(member_type)
        elif get_origin(member_type) is list:
            samples.append(generate_samples(get_args(member_type)[0]))
        elif get_origin(member_type) is dict:
            samples.append({"key": "value"})
        elif issubclass(member_type, pydantic.BaseModel):
            fields = {name: generate_samples(field) for name, field in get_model_fields(member_type).items()}
            for index in range(max(map(len, fields.values()))):
                samples.append({name: values[index % len(values)] for name, values in fields.items()})
        else:
            samples.append(SCALAR_SAMPLES[member_type])
    return samples


def assert_fields_match(actual, raw):
    """Assert recursively that each field of `raw` is an attribute of `actual` with the same value."""
    if isinstance(actual, msgspec.Struct):
        for name, value in raw.items():
            assert_fields_match(getattr(actual, name), value)
    elif isinstance(actual, tuple):
        for item, value in zip(actual, raw, strict=True):
            assert_fields_match(item, value)
    elif raw is not None:
        assert actual == (datetime.fromisoformat(raw) if isinstance(actual, datetime) else raw)


SCALAR_SAMPLES = {
    str: "s",
    int: 3,
    float: 1.5,
    bool: True,
    NoneType: None,
    datetime: "2026-10-21T01:02:03.456Z",
    object: "x",
}
SDK_MODELS = index_by_event_type(BetaManagedAgentsStreamSessionEvents)


def test_event_classes_match_the_sdk_event_types():
    assert len(SDK_MODELS) == 44
    assert (
        events.CLASSES.keys()
        == SDK_MODELS.keys()
        >= index_by_event_type(BetaManagedAgentsStreamSessionThreadEvents).keys()
    )
    assert {cls.__name__ for cls in events.CLASSES.values()} <= set(events.__all__)


@pytest.mark.parametrize("name", SDK_MODELS)
def test_event_class_has_the_sdk_fields(name):
    actual = set(events.CLASSES[name].__struct_fields__)
    sdk_fields = get_model_fields(SDK_MODELS[name]).keys()
    assert sdk_fields - actual == {"type"}
    assert actual - sdk_fields <= {"id", "processed_at", "session_thread_id"}  # inherited from a base class


@pytest.mark.parametrize("name", SDK_MODELS)
def test_sdk_samples_decode_into_typed_fields(name):
    for raw in generate_samples(SDK_MODELS[name]):
        event = events.decode(json.dumps(raw).encode())
        assert type(event) is events.CLASSES[name]
        assert event.raw == raw
        assert_fields_match(event, raw)


@pytest.mark.parametrize("name", SDK_MODELS)
def test_event_is_frozen_and_can_be_copied_and_pickled(name):
    raw = generate_samples(SDK_MODELS[name])[0] | {"new": [1]}
    event = events.decode(json.dumps(raw).encode())
    with pytest.raises(AttributeError):
        event.id = "other"
    for duplicate in copy.copy(event), copy.deepcopy(event), pickle.loads(pickle.dumps(event)):
        assert (duplicate, duplicate.raw) == (event, raw)
