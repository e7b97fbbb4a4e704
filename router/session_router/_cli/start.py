"""`run --agent`, which starts a session and reports its result to a script or a CI job."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import click

from session_handlers import Transcript
from session_handlers.inert import visible

from .. import APIError, Done, Outcome, Router, Session, Terminated
from .._handler_api.json_values import encode_json
from .._handler_api.registry import get_routes
from .._provisioning.fields import parse_fields
from .._provisioning.uploads import parse_files
from .._tasks import open_task_group
from .output import get_exit_status, serialize_outcome
from .process import EXIT_BROKEN_PIPE, EXIT_FAILED_THREAD
from .run import find_or_add_inbox, prompt_for_approvals
from .sessions import open_client


@contextlib.contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yield the only writer of stdout. What the application and its subprocesses print goes to stderr instead."""
    sys.stdout.flush()
    descriptor = sys.stdout.fileno()
    with contextlib.suppress(BrokenPipeError), open(os.dup(descriptor), "w", encoding="ascii") as stdout:
        os.dup2(sys.stderr.fileno(), descriptor)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), descriptor)
        return
    sys.exit(EXIT_BROKEN_PIPE)


async def run_new_session(
    router: Router,
    stdout: TextIO,
    *,
    agent: str,
    environment: str,
    message: str,
    files: Sequence[Path],
    output_directory: Path | None,
    no_save: bool,
    max_cost_cents: int | None,
    title: str | None,
    metadata: Sequence[tuple[str, str]],
    store: str | None,
    name: str,
    no_prompt: bool,
    shared: bool,
    timeout: float | None,
    as_json: bool,
) -> int:
    inbox = find_or_add_inbox(router, store, name)
    router.include(Transcript(sys.stderr))
    cost = {"amount": str(max_cost_cents), "currency": "USD"}
    try:  # `start_session` checks these too, but its errors could not be told from those of the application
        parse_fields(environment, {"metadata": dict(metadata)})
        parse_files(files, ())
    except (ValueError, OSError) as error:
        raise click.UsageError(visible(str(error))) from None
    async with (
        open_client(agent) as client,
        inbox.store,
        router.start_session(
            client,
            agent=agent,
            environment_id=environment,
            files=files,
            store=store or inbox.store,
            shared=shared,
            title=title,
            metadata=dict(metadata),
            budget=max_cost_cents and {"type": "limit", "max_list_cost": cost},
        ) as session,
    ):
        _print_notice(f"Started {session.id}")
        async with open_task_group() as tasks:
            tasks.start_soon(prompt_for_approvals, inbox, [session.id], not no_prompt)
            try:
                outcome = await session.run(message, timeout=timeout)
            finally:
                tasks.cancel_scope.cancel()
        _report_outcome(session.id, outcome)
        paths: list[str] = []
        try:
            if not (no_save or (isinstance(outcome, Terminated) and outcome.reason == "deleted")):
                await _save_files(session, output_directory or Path("outputs"), paths)
        finally:  # a failed download must not lose the result
            if as_json:
                _write_json(stdout, _serialize_result(session.id, outcome, paths))
            elif isinstance(outcome, Done):
                _write_json(stdout, outcome.output if get_routes(router).output_tool else outcome.text)
    return get_exit_status(outcome) or (EXIT_FAILED_THREAD if outcome.failed_threads else 0)


async def _save_files(session: Session, output_directory: Path, paths: list[str]) -> None:
    """Save every file that can be downloaded, then raise the first error."""
    errors = []
    for file in await session.list_files():
        try:
            paths.append(str(await file.save_to(output_directory)))
        except APIError as error:
            errors.append(error)
            _print_notice(f"Could not download {file.name}")
        else:
            _print_notice(f"Saved {paths[-1]}")
    if errors:
        raise errors[0]


def _report_outcome(session_id: str, outcome: Outcome) -> None:
    for thread in outcome.failed_threads:
        cause = _describe_cause(thread) or thread.stop_reason
        _print_notice(f"The subagent {thread.agent_name or thread.id} failed: {cause}")
    _print_notice(": ".join(filter(None, [session_id, type(outcome).__name__, _describe_cause(outcome)])))


def _describe_cause(result: object) -> str | None:
    error = getattr(result, "error", None)
    return error.message if error else getattr(result, "explanation", None)


def _serialize_result(session_id: str, outcome: Outcome, paths: list[str]) -> dict[str, object]:
    failed_threads = [
        {"id": thread.id, "agent": thread.agent_name, "stop_reason": thread.stop_reason}
        for thread in outcome.failed_threads
    ]
    fields = {"output": outcome.output, "failed_threads": failed_threads, "files": paths}
    return serialize_outcome(session_id, outcome) | fields


def _write_json(stdout: TextIO, value: object) -> None:
    print(json.dumps(json.loads(encode_json(value))), file=stdout)  # ASCII, so control characters are escaped


def _print_notice(text: str) -> None:
    click.echo(visible(text), err=True)
