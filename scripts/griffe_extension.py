"""Rewrites signatures for the generated API reference, so that they can be read without the private modules."""

import inspect

import attrs
import griffe
import msgspec

ATTRS_DECORATORS = {"attrs.define", "attrs.frozen"}
LITERAL_TYPES = bool | int | float | str | None
INTERNAL_MEMBERS = {
    "Fault": "inject",
    "Faults": "schedule_stream_fault select_fault should_swallow_answers validate_results",
    "Messages": "create_message",
    "SimSession": (
        "abandon_call announce_thread create_thread driver is_specified runtime serialize_object set_driver "
        "stored_status thread_paginator unspecified_fields"
    ),
    "SimThread": "broadcast_event dequeue_event enqueue_event is_announced list_events serialize_object store_event",
    "Thread": "has_ended_on_own_stream meter own_stream_status_count primary_stream_status_count sort_key",
}
"""By exported class, the members that have no underscore only because other modules of the library use them."""


class PublicSignatures(griffe.Extension):
    """Adds attrs constructors, hides internal members, and expands named defaults and private type aliases."""

    def __init__(self):
        self.exported_paths = set()

    def on_package(self, *, pkg, **kwargs):
        self.exported_paths |= {
            module[str(name)].canonical_path
            for module in walk_definitions(pkg)
            if module.is_module and is_public_path(module.path)
            for name in module.exports or ()
            if str(name) in module.members
        }

    def on_class(self, *, cls, **kwargs):
        is_in_public_module = cls.module.exports is None and is_public_path(cls.path)
        if cls.path in self.exported_paths or is_in_public_module:
            if is_attrs_class(cls):
                describe_attrs_class(cls)
            elif isinstance(griffe.dynamic_import(cls.path), msgspec.StructMeta):
                add_constructor(cls, describe_struct_defaults(cls))
            remove_internal_members(cls, self.exported_paths)
            for name in INTERNAL_MEMBERS.get(cls.name, "").split():
                cls.members.pop(name, None)
            if cls.name == "Thread":  # only the router creates one, and its constructor takes the internal fields
                cls.members.pop("__init__", None)

    def on_attribute(self, *, attr, **kwargs):
        if "instance-attribute" in attr.labels and "class-attribute" not in attr.labels:
            attr.value = None  # the expression that __init__ assigns is not a default
        attr.labels -= {"class-attribute", "instance-attribute", "module-attribute"}

    def on_function(self, *, func, **kwargs):
        for parameter in func.parameters:
            parameter.default = resolve_constant(parameter.default, func)
            parameter.annotation = expand_aliases(parameter.annotation, func, self.exported_paths)
        func.returns = expand_aliases(func.returns, func, self.exported_paths)


def walk_definitions(parent):
    yield parent
    for member in parent.members.values():
        if not member.is_alias:
            yield from walk_definitions(member)


def is_public_path(path):
    return "._" not in path


def is_attrs_class(definition):
    return any(decorator.callable_path in ATTRS_DECORATORS for decorator in definition.decorators)


def describe_attrs_class(definition):
    """Show plain defaults in place of `field(...)` calls, and add the `__init__` that attrs generates."""
    runtime_class = griffe.dynamic_import(definition.path)
    fields = {field.alias: field for field in attrs.fields(runtime_class)}
    for field in fields.values():
        if not field.name.startswith("_") and field.name in definition.all_members:
            attribute = definition.all_members[field.name]
            (attribute.final_target if attribute.is_alias else attribute).value = format_default(field.default)
    if "__init__" not in definition.members:
        add_constructor(definition, {alias: (field.name, field.default) for alias, field in fields.items()})


def describe_struct_defaults(definition):
    fields = msgspec.structs.fields(griffe.dynamic_import(definition.path))
    return {field.name: (field.name, field.default) for field in fields if not field.name.startswith("_")}


def add_constructor(definition, fields):
    """Add a generated `__init__`. `fields` maps each parameter's name to its attribute's name and default."""
    parameters = griffe.Parameters(griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword))
    for name, parameter in inspect.signature(griffe.dynamic_import(definition.path)).parameters.items():
        if name in fields:
            attribute_name, default = fields[name]
            attribute = definition.all_members.get(attribute_name)
            annotation = None if attribute is None else attribute.annotation
            kind = griffe.ParameterKind[parameter.kind.name.lower()]
            parameters.add(griffe.Parameter(name, annotation=annotation, kind=kind, default=format_default(default)))
    definition.set_member("__init__", griffe.Function("__init__", parameters=parameters, returns="None"))


def format_default(default):
    if default is attrs.NOTHING or default is msgspec.NODEFAULT:
        return None
    is_literal = isinstance(default, LITERAL_TYPES | tuple) and not repr(default).startswith("<")
    return repr(default) if is_literal else "..."


def remove_internal_members(cls, exported_paths):
    """Remove an undocumented constructor or attribute if its types include a class that users cannot import."""

    def has_private_class(annotation):
        parts = annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ()
        definitions = [find_definition(part, cls) for part in parts]
        return any(
            definition.is_class and not is_public_path(definition.path) and definition.path not in exported_paths
            for definition in definitions
            if definition is not None
        )

    has_documented_parameters = cls.docstring is not None and "Args:" in cls.docstring.value
    for name, member in list(cls.members.items()):
        if member.is_alias or member.has_docstring:
            continue
        annotations = []
        if member.is_attribute:
            annotations = [member.annotation]
        elif name == "__init__" and not has_documented_parameters:
            annotations = [parameter.annotation for parameter in member.parameters]
        if any(map(has_private_class, annotations)):
            cls.del_member(name)


def find_definition(expression, owner):
    """Return the object of this project that a name refers to, or None."""
    if not isinstance(expression, griffe.ExprName):
        return None
    try:
        definition = owner.modules_collection[expression.canonical_path]
        return definition.final_target if definition.is_alias else definition
    except KeyError, griffe.AliasResolutionError:
        return None


def resolve_constant(default, owner):
    definition = find_definition(default, owner)
    if definition is None or not definition.is_attribute:
        return default
    value = griffe.dynamic_import(definition.path)
    return repr(value) if isinstance(value, LITERAL_TYPES) else default


def expand_aliases(annotation, owner, exported_paths):
    """Expand the type aliases that are not exported, at the top level of an annotation and in its unions."""
    if isinstance(annotation, griffe.ExprBinOp):
        left = expand_aliases(annotation.left, owner, exported_paths)
        right = expand_aliases(annotation.right, owner, exported_paths)
        return griffe.ExprBinOp(left, annotation.operator, right)
    definition = find_definition(annotation, owner)
    if definition is None or not definition.is_type_alias or definition.path in exported_paths:
        return annotation
    return expand_aliases(definition.value, owner, exported_paths)
