"""A custom tool: its options, its definition and the parsing of its arguments."""

import copy
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import attrs

from ..._core.calls import Call
from ...errors import ToolError, WiringError
from ..context import Context
from ..hints import get_signature, list_union_members
from ..signature_checks import (
    check_duration,
    check_handler,
    format_suggestion,
    get_bound_keywords,
    get_function_name,
    get_parameter_hint,
    is_async,
    iter_wrapped_callables,
    unwrap_partials,
)
from .business_keys import BusinessKey
from .docstrings import split_docstring
from .inputs.compiler import KeyForm
from .inputs.parser import InputParser
from .sdk_errors import ToolErrorTranslator, call_async, call_sync

_PERMISSION_POLICY_TYPES = {"allow": "always_allow", "ask": "always_ask", "auto": "auto"}
_KEY_FORMS: tuple[KeyForm, ...] = ("given", "minimal")


class ToolOptions(TypedDict, total=False):
    """The options of `@router.tool(...)`, which documents them."""

    name: str
    description: str
    input_schema: Mapping[str, Any]
    permission: Literal["allow", "ask", "auto"]
    timeout: float
    idempotent: bool
    recover: Callable[[Call, Context], Awaitable[object]]
    key: str | Sequence[str] | Callable[..., object]
    key_scope: Literal["session", "store"]
    key_lifetime: float


class Tool:
    """A function that is registered as a custom tool. Raises WiringError for invalid options or parameters."""

    context_factory: Callable[[], Any] | None = None
    """Set for an SDK tool that is an async context manager, which must be entered before a call."""

    def __init__(self, function: Callable[..., object], options: ToolOptions) -> None:
        self.function = function
        self.name: str = options.get("name") or getattr(unwrap_partials(function), "__name__", "")
        self.timeout = options.get("timeout", 300)
        self.idempotent = options.get("idempotent", False)
        self.permission = options.get("permission", "allow")
        self.recover = options.get("recover")
        self.key_lifetime = options.get("key_lifetime")
        self.is_async = is_async(function)
        self._options = options
        self._check_options()
        self._injected: dict[str, type] = {}
        self._parser = self._create_input_parser()
        has_record_key = "key" in options and "$defs" in self._parser.schema
        self._key_parsers = [self._create_input_parser(key_form=form) for form in _KEY_FORMS if has_record_key]
        self._key = self._create_business_key()
        if self.recover is not None:
            self.recover = functools.partial(call_async, self.recover)

    @functools.cached_property
    def declares_defer(self) -> bool:
        """Whether the function's return annotation names `Defer`."""
        return bool(re.search(r"\bDefer\b", str(get_signature(self.function).return_annotation)))

    @functools.cached_property
    def _input_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = self.build_definition()["input_schema"]
        return schema

    def copy_input_schema(self) -> dict[str, Any]:
        return copy.deepcopy(self._input_schema)

    def build_definition(self) -> dict[str, Any]:
        """Return the entry for an agent's `tools`."""
        definition = {"type": "custom", **Tool.build_messages_definition(self)}
        if permission := self._options.get("permission"):
            definition["permission_policy"] = {"type": _PERMISSION_POLICY_TYPES[permission]}
        return definition

    def build_messages_definition(self) -> dict[str, Any]:
        """Return the entry for the `tools` of a Messages API request."""
        description = self._options.get("description") or self._split_docstring()[0] or self.name
        return {"name": self.name, "description": description, "input_schema": self._build_schema()}

    def check_session_support(self) -> None:
        """Raise WiringError if the tool has a restriction that only the Messages API enforces."""

    def parse_arguments(self, call: Call) -> dict[str, Any]:
        """Return the call's input as typed arguments. Raises ToolError, so that the model can correct the input."""
        return self._read_input(call, functools.partial(self._parse_with, self._parser))

    def fill_defaults(self, call: Call) -> Call:
        """Return `call` with defaults added to its JSON input. Raises ToolError for invalid input.

        A default that varies between calls or is not JSON serializable is omitted.
        The tool must therefore run on the original call.
        """
        return self._replace_input(call, self._parser.fill_defaults)

    def compute_key_forms(self, arguments: dict[str, Any], call: Call, ctx: Context) -> list[str]:
        """Return the equivalent encodings of the business key, or [] if the call has no key.

        They differ only in dataclass fields that have their default value. The first has the fields that the input
        has, and the last has all of them.
        """
        if self._key is None:
            return []
        variants = [self._read_input(call, functools.partial(self._parse_with, parser)) for parser in self._key_parsers]
        variants.append(arguments)
        with ToolErrorTranslator():
            return [form for variant in variants if (form := self._key.compute_value(variant, call, ctx))]

    def bind_arguments(self, arguments: dict[str, Any], call: Call, ctx: Context) -> Callable[[], Any]:
        injected = {name: call if cls is Call else ctx for name, cls in self._injected.items()}
        bound_function: Callable[[], Any] = functools.partial(self.function, **arguments, **injected)
        return (
            functools.partial(call_async, bound_function)
            if self.is_async
            else functools.partial(call_sync, bound_function)
        )

    def describe_failure(self, error: Exception) -> str:
        """Return the result text for an unexpected exception, whose message may hold secrets."""
        return f"The tool failed with {type(error).__name__}."

    def _split_docstring(self) -> tuple[str, dict[str, str]]:
        function = unwrap_partials(self.function)
        docstrings = (inspect.getdoc(layer) for layer in iter_wrapped_callables(function))
        return split_docstring(next(filter(None, docstrings), ""), get_signature(function).parameters)

    def _build_schema(self) -> dict[str, Any]:
        _, descriptions = self._split_docstring()
        schema = copy.deepcopy(self._parser.schema)
        for field in self._parser.fields:
            property_schema = schema["properties"][field.json_name]
            texts = dict.fromkeys(filter(None, [property_schema.get("description"), descriptions.get(field.name)]))
            if texts:
                property_schema["description"] = "\n\n".join(texts)
        return schema

    def _parse_with(self, parser: InputParser, input: dict[str, Any]) -> dict[str, Any]:
        return parser.parse_arguments(input)

    def _replace_input(self, call: Call, read: Callable[[dict[str, Any]], dict[str, Any]]) -> Call:
        return attrs.evolve(call, input=self._read_input(call, read))

    def _list_input_names(self) -> list[str]:
        return [field.name for field in self._parser.fields]

    def _is_input_parameter(self, parameter: inspect.Parameter) -> bool:
        return True

    def _read_input(self, call: Call, read: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        if call.malformed:
            raise ToolError("The call could not be read, so the tool did not run.")
        try:
            with ToolErrorTranslator():
                return read(call.input)
        except ValueError as error:
            raise ToolError(f"Invalid input for {self.name}: {error}") from None

    def _check_options(self) -> None:
        options = self._options
        known_options = ToolOptions.__annotations__
        if not callable(self.function):
            raise WiringError(f"{self.function!r} is not a function. To name a tool, use @router.tool(name=...).")
        for key in options.keys() - known_options.keys():
            raise self._create_wiring_error(f"has no option {key!r}.{format_suggestion(key, known_options)}")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", self.name):
            raise self._create_wiring_error("needs a name of 1 to 128 letters, digits, _ and -. Give one with name=.")
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise self._create_wiring_error("is a generator. Return its result instead.")
        if self.permission not in _PERMISSION_POLICY_TYPES:
            raise self._create_wiring_error("needs permission= to be 'allow', 'ask' or 'auto'.")
        if not isinstance(self.idempotent, bool):
            raise self._create_wiring_error("needs idempotent= to be True or False.")
        check_duration("timeout", self.timeout)
        if self.recover is not None:
            check_handler(self.recover, "recover hook", {"call": [Call], "ctx": [Context]})
        scope = options.get("key_scope", "session")
        if scope == "store" and "key" in options:
            check_duration("With key_scope='store', key_lifetime", self.key_lifetime)
        elif scope != "session" or self.key_lifetime is not None:
            raise self._create_wiring_error(
                "can widen its key only with all of key=, key_scope='store' and key_lifetime=."
            )

    def _create_input_parser(self, *, key_form: KeyForm | None = None) -> InputParser:
        bound_keywords = get_bound_keywords(self.function)  # the model must not override them
        inputs = []
        for name, parameter in get_signature(self.function).parameters.items():
            if name in bound_keywords or not self._is_input_parameter(parameter):
                continue
            hint, members = self._read_parameter(parameter)
            # Inject these even inside `| None`, Annotated or an alias, so that the model can never supply them.
            if injected := [cls for cls in (Call, Context) if cls in members]:
                self._injected[name] = injected[0]
            else:
                inputs.append((parameter, hint))
        try:
            return InputParser(inputs, key_form=key_form)
        except (TypeError, ValueError) as error:
            raise self._create_wiring_error(
                f"has a parameter that cannot be validated as JSON ({error}). Use JSON's types, Literal, enums, "
                "dataclasses, attrs classes, TypedDicts or pydantic models, with names that are defined at run time."
            ) from error

    def _read_parameter(self, parameter: inspect.Parameter) -> tuple[Any, list[Any]]:
        """Return the parameter's type hint and the types that it accepts."""
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise self._create_wiring_error(
                f"cannot take `{parameter}`. Give each input a named parameter, or pass input_schema=."
            )
        if name == "self":
            raise self._create_wiring_error(
                "has no instance. Register a bound method, as in `router.tool(instance.method)`."
            )
        if parameter.annotation is parameter.empty:
            raise self._create_wiring_error(f"has no annotation for `{name}`. Add one, such as `{name}: str`.")
        try:
            hint = get_parameter_hint(self.function, parameter)
            return hint, list_union_members(hint)
        except NameError as error:
            raise self._create_wiring_error(
                f"has an annotation for `{name}` that cannot be found ({error}). Define it at module level, "
                "before the tool and not under TYPE_CHECKING."
            ) from None

    def _create_business_key(self) -> BusinessKey | None:
        if "key" not in self._options:
            return None
        try:
            return BusinessKey(self._options["key"], self._list_input_names(), self._injected)
        except (TypeError, ValueError) as error:
            raise self._create_wiring_error(str(error)) from None

    def _create_wiring_error(self, reason: str) -> WiringError:
        return WiringError(f"The tool {get_function_name(self.function)} {reason}")
