"""The stored escalation of a call whose session was parked while the escalation handler was suspended."""

import json
import time
from typing import Self

from attrs import asdict, frozen

from .._handler_api.decisions import Escalate

_MIN_RESUME_TIMEOUT = 5.0
"""Seconds that a handler gets when it is resumed at or after the deadline, to return an answer that it has stored."""


@frozen
class SavedEscalation:
    """Keeps the call escalated, so that no approver that runs again can replace a person's answer with an allow."""

    escalate: Escalate
    deadline: float
    """When the escalation times out, in Unix seconds."""
    may_have_started: bool = True
    """False if, when the session was parked, nothing indicated that another store has a claim on the call."""

    @property
    def resume_timeout(self) -> float:
        return max(self.deadline - time.time(), _MIN_RESUME_TIMEOUT)

    def encode_json(self) -> str:
        fields = asdict(self)
        del fields["escalate"]["part"]  # an earlier release cannot read it, and approvers give it again
        if self.escalate.approvers is None and self.escalate.required_approvals == 1:
            # An earlier release fails on these fields, which is right only if it would otherwise ignore a requirement.
            del fields["escalate"]["approvers"], fields["escalate"]["required_approvals"]
        return json.dumps(fields)

    @classmethod
    def decode_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(Escalate(**fields["escalate"]), fields["deadline"], fields["may_have_started"])
