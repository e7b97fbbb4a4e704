"""The decisions that an approver can return."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import field, frozen, validators


def _copy_input(value: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Copy `value` through JSON, so that what is checked is what is stored and run."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"updated_input must be a dict with the call's whole input, got {type(value).__name__}.")
    try:
        copied: dict[str, Any] = json.loads(json.dumps(dict(value), allow_nan=False, ensure_ascii=False).encode())
    except TypeError, ValueError, RecursionError:
        raise ValueError("updated_input must contain only JSON values, with finite numbers and valid text.") from None
    return copied


def _convert_names(parameter: str, names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f'{parameter} must be a list of names, such as ["ana"], got {type(names).__name__}.')
    converted = tuple(names)
    if not all(isinstance(name, str) for name in converted):
        raise TypeError(f"Each name in {parameter} must be a string.")
    if not all(name and name == name.strip() for name in converted):
        raise ValueError(f"A name in {parameter} is empty, or starts or ends with whitespace.")
    return converted


def _convert_approved_by(names: Iterable[str]) -> tuple[str, ...]:
    return () if names == () else _convert_names("approved_by", names)


def _convert_approvers(names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    approvers = _convert_names("approvers", names)
    if not approvers:
        raise ValueError("approvers is empty, so nobody could answer. Name someone, or pass None for anyone.")
    if len(set(approvers)) < len(approvers):
        raise ValueError("approvers contains a name twice. One person counts once, so list each name once.")
    return approvers


@frozen
class Allow:
    """Run the call, unless another approver denies or escalates it.

    Args:
        by: The rule or user that decided, reported to `on_answer`. Defaults to the handler's name.
        updated_input: The whole input with which the tool runs instead of the model's. Only a tool of this router can
            run on changed input, which must fit its schema and pass the approvers again. Otherwise the call is denied.
        approved_by: The people who agreed, from an escalation handler. Defaults to `by` alone. The call is denied
            unless they satisfy the escalation's `approvers` and `required_approvals`.

    Raises:
        TypeError: `updated_input` is not a dict, or `approved_by` is not a list of strings.
        ValueError: `updated_input` is not JSON, or a name in `approved_by` is blank.
    """

    by: str = field(default="", kw_only=True, eq=False)
    updated_input: dict[str, Any] | None = field(
        default=None, kw_only=True, converter=_copy_input, repr=False, hash=False
    )
    approved_by: tuple[str, ...] = field(default=(), kw_only=True, converter=_convert_approved_by, eq=False)


@frozen
class Deny:
    """Reject the call.

    Args:
        reason: The explanation that is sent to the agent.
        by: The rule or user that decided, reported to `on_answer`. Defaults to the handler's name.

    Raises:
        TypeError: `reason` is not a string.
    """

    reason: str = field(default="", validator=validators.instance_of(str))
    by: str = field(default="", kw_only=True, eq=False)


@frozen
class Escalate:
    """Pass the call to the router's escalation handler.

    Args:
        reason: Why the call needs review, for the escalation handler.
        timeout: Seconds to wait for the escalation handler before the call is denied.
        by: The rule or user that decided. Defaults to the handler's name.
        approvers: The names of the people who may answer, compared exactly. None lets anyone answer.
        required_approvals: How many different people must allow the call.
        part: The part of the input that needs review, such as one command of a script.

    Raises:
        TypeError: `reason` is not a string, `approvers` is not a list of strings, or `required_approvals` is not an
            integer.
        ValueError: `timeout` is not greater than 0; `approvers` is empty or has a blank or repeated name; or
            `required_approvals` is less than 1 or more than the number of `approvers`.
    """

    reason: str = field(default="", validator=validators.instance_of(str))
    timeout: float = field(default=900, kw_only=True, validator=validators.gt(0))
    by: str = field(default="", kw_only=True, eq=False)
    approvers: tuple[str, ...] | None = field(default=None, kw_only=True, converter=_convert_approvers)
    required_approvals: int = field(default=1, kw_only=True)
    part: str = field(default="", kw_only=True, validator=validators.instance_of(str), repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        count = self.required_approvals
        if type(count) is not int:
            raise TypeError(f"required_approvals must be an integer, got {type(count).__name__}.")
        if count < 1:
            raise ValueError(f"required_approvals must be at least 1, got {count}.")
        if self.approvers and count > len(self.approvers):
            raise ValueError(f"required_approvals is {count}, but approvers names only {len(self.approvers)}.")


Decision = Allow | Deny | Escalate
"""The return value of an approver. An approver abstains by returning None instead."""
