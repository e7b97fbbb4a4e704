"""An audit log of the router's answers, in JSON Lines."""

import json
import os
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import anyio

from session_router import AuditRecord, ConfigurationError, Context, Router

from ._redaction import Redactor


class AuditLog(Router):
    """Appends a line for each decision, tool start, delivery and unanswered end of a call.

    No allow is sent and no tool starts before its line is written. If the write fails, the call is denied.
    If `path` is not writable at the start, the attach raises `ConfigurationError`.

    Args:
        path: The log file. It is created with mode 0600, and reopened for each line so that it can be rotated or
            shared.
        inputs: Whether to also record each call's input, any `updated_input`, and the reason for a denial, which may
            quote the input. The session's metadata is recorded too, for `replay_policy`. Recognized secrets are
            redacted, but no pattern finds every secret.
        redact: The names of further input fields to redact, at any depth.
    """

    def __init__(self, path: str | os.PathLike[str], *, inputs: bool = False, redact: Iterable[str] = ()) -> None:
        super().__init__()
        self._path = os.path.abspath(os.path.expanduser(path))
        self._includes_inputs = inputs
        self._lock = threading.Lock()
        self._is_last_write_complete = True
        self._redactor = Redactor(redact)
        self.on_attach(self._check_writable)
        self.auditor(self._write_record)

    async def _check_writable(self, ctx: Context) -> None:
        try:
            await anyio.to_thread.run_sync(self._append_line, b"")
        except OSError as error:
            raise ConfigurationError(
                f"The audit log {self._path} cannot be written: {error.strerror}. "
                "Create its directory, or pass another path."
            ) from error

    async def _write_record(self, record: AuditRecord, ctx: Context) -> None:
        thread = ctx.thread
        entry: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "session": ctx.origin,
            "thread": thread.id,
            "agent": thread.agent_name,
            "run": thread.run_id,
            "call": record.call.id,
            "tool": record.call.full_name,
            "decision": record.decision,
            "by": record.by,
            "delivered": record.delivered,
        }
        if record.updated_input is not None:
            entry["input_changed"] = True
        if self._includes_inputs and record.delivered is None:
            entry |= {
                "input": self._redactor.redact_value(record.call.input),
                "reason": self._redactor.redact_value(record.reason),
                "context": self._build_context(record, ctx),
            }
            if record.updated_input is not None:
                entry["updated_input"] = self._redactor.redact_value(record.updated_input)
        # ASCII only, so that no line separator or terminal control character from an agent reaches the file.
        line = json.dumps(entry).encode() + b"\n"
        await anyio.to_thread.run_sync(self._append_line, line, abandon_on_cancel=True)

    def _build_context(self, record: AuditRecord, ctx: Context) -> dict[str, Any]:
        """Return what a replay needs besides the input."""
        context = {"kind": record.call.kind, "permission": record.call.permission, "primary": ctx.thread.is_primary}
        if not ctx.session:
            return context
        metadata = self._redactor.redact_value(ctx.session.metadata)
        return context | {"metadata": metadata, "external_id": ctx.session.external_id}

    def _append_line(self, line: bytes) -> None:
        with self._lock, open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if not line:
                return
            # A full disk or a crash can leave a partial line. Terminate it, so that this line stays valid JSON.
            if os.fstat(file.fileno()).st_size and not self._ends_with_newline():
                line = b"\n" + line
            self._is_last_write_complete = False
            file.write(line)
            file.flush()
            self._is_last_write_complete = True

    def _ends_with_newline(self) -> bool:
        try:
            with open(self._path, "rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read(1) == b"\n"
        except PermissionError:  # a write-only log
            return self._is_last_write_complete
