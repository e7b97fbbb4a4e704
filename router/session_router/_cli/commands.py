"""The commands and their options. Their implementations are imported lazily, to keep `--help` fast."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .process import ErrorReportingGroup, run_command
lazy from . import control, policies
lazy from .approvals import (
    allow_request,
    answer_question,
    deny_request,
    print_grants,
    print_history,
    print_requests,
    revoke_grant,
)
lazy from .demo import run_demo
lazy from .demo_page import serve_demo_page
lazy from .loading import load_router, load_script
lazy from .record import record_session
lazy from .replay import run_replay
lazy from .run import route_sessions
lazy from .simulate import ReleaseScript, serve_simulator
lazy from .start import reserve_stdout, run_new_session
lazy from .watch import watch_session


def _parse_session_id(value: str) -> str:
    if not value.strip(". "):  # for example, an unset shell variable
        raise click.BadParameter(f"{value!r} is not a valid session id.")
    return value


def _parse_message(value: str) -> str:
    text = sys.stdin.read() if value == "-" else value
    if not text.strip():
        raise click.BadParameter("A message cannot be empty.")
    return text


def _parse_seconds(value: str) -> float:
    seconds = float(value)
    if not seconds > 0:  # also rejects NaN
        raise click.BadParameter("Expected a number of seconds greater than 0.")
    return seconds


def _parse_dollars(value: str) -> int:
    """Return the amount in cents."""
    match = re.fullmatch(r"\$?([0-9]{0,9})(?:\.([0-9]{1,2}))?", value)
    if not (cents := match and int(match[1] + (match[2] or "").ljust(2, "0"))):
        raise click.BadParameter("Expected US dollars above 0 with at most two decimals, such as 2.50.")
    return cents


def _parse_metadata_item(value: str) -> tuple[str, str]:
    key, separator, text = value.partition("=")
    if not separator:
        raise click.BadParameter("Expected KEY=VALUE.")
    return key, text


_NEW_SESSION_OPTIONS = (
    *("agent", "environment", "files", "output_directory", "no_save"),
    *("max_cost_cents", "title", "metadata"),
)
_FILE_PATH = click.Path(dir_okay=False, path_type=Path)

_session_argument = click.argument("session_id", metavar="SESSION", type=_parse_session_id)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
_policy_option = click.option(
    "--policy", "policy_file", type=_FILE_PATH, help="A policy in TOML, or Claude Code's settings."
)
_workdir_option = click.option("--workdir", help="The project's directory in the sandbox, for Claude Code's settings.")
_stay_option = click.option("--stay", is_flag=True, help="Continue after the turn, until the session ends.")
_timeout_option = click.option(
    "--timeout", type=_parse_seconds, metavar="SECONDS", help="Stop waiting. The session continues."
)
_thread_option = click.option("--thread", metavar="THREAD", help="One thread, by its id or its agent's name.")
_store_option = click.option("--store", metavar="LOCATION", help="A path or URL, instead of the default store.")
_inbox_name_option = click.option("--name", default="", help="The name of the inbox within the store.")
_by_option = click.option("--by", help="The approver's name. Defaults to your login name.")
_request_argument = click.argument("request_id", metavar="REQUEST")


@click.group(cls=ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="session-router")
def main() -> None:
    """Route Claude Managed Agents sessions to handlers, approvers and tools.

    Commands reach the API with ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL. To try them with no key, start
    `session-router simulate`.
    """


@main.command("demo")
@click.option("--page", is_flag=True, help="Open the approvals page with sample requests instead.")
def handle_demo_command(page: bool) -> None:
    """Route a simulated multi-agent session. Needs no key."""
    run_command(serve_demo_page if page else run_demo, until_stopped=page)


@main.command("run")
@click.argument("arguments", metavar="[MODULE:ROUTER] SESSION...", type=_parse_session_id, nargs=-1)
@_policy_option
@click.option("-m", "--message", type=_parse_message, help="Send this to each session first.")
@click.option("--agent", metavar="ID", help="Start a new session of this agent, instead of routing SESSION.")
@click.option("--environment", metavar="ID", help="The new session's environment.")
@click.option("--file", "files", type=Path, multiple=True, metavar="PATH", help="Upload a file. Can be repeated.")
@click.option(
    "--output-directory",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Where to save the new session's output files. Default: outputs.",
)
@click.option("--no-save", is_flag=True, help="Do not wait for or save the output files.")
@click.option("--max-cost", "max_cost_cents", type=_parse_dollars, metavar="DOLLARS", help="Cap the session's cost.")
@click.option("--title", help="The new session's title.")
@click.option("--metadata", type=_parse_metadata_item, multiple=True, metavar="KEY=VALUE", help="Can be repeated.")
@_store_option
@_inbox_name_option
@click.option("--no-prompt", is_flag=True, help="Leave escalated calls to the `approvals` command.")
@click.option("--shared", is_flag=True, help="Wait for other clients to answer unhandled calls.")
@_stay_option
@click.option(
    "--timeout", type=_parse_seconds, metavar="SECONDS", help="Stop waiting. Only a new session is interrupted."
)
@_json_option
def handle_run_command(arguments: tuple[str, ...], policy_file: Path | None, **options: Any) -> None:
    """Route sessions with a router or a policy.

    Prompts for escalated calls in the terminal. The exit status identifies the outcome: 0 is Done.

    With --agent, --environment and -m, it starts a session, prints its typed output as JSON and saves its files.
    """
    router_name = arguments[0] if arguments and ":" in arguments[0] else None
    session_ids = arguments[1:] if router_name else arguments
    if options["agent"] is not None:
        _check_new_session_options(session_ids, options)
        del options["stay"]
        with reserve_stdout() as stdout:
            run_command(run_new_session, load_router(router_name, policy_file), stdout, **options)
    for parameter in click.get_current_context().command.params:
        if parameter.name in _NEW_SESSION_OPTIONS and options.pop(parameter.name) not in (None, False, ()):
            raise click.UsageError(f"{parameter.opts[0]} applies only to a new session. Add --agent, or omit it.")
    if not session_ids:
        raise click.UsageError("Expected at least one session id, or --agent to start a session.")
    for session_id in session_ids:
        if session_id.endswith((".py", ".toml")):  # the other sessions would be routed without its rules
            correct_form = f"{session_id}:router" if session_id.endswith(".py") else f"--policy {session_id}"
            raise click.UsageError(
                f"{session_id} is a file, not a session. Write it as `{correct_form}`, before the sessions."
            )
    run_command(route_sessions, load_router(router_name, policy_file), list(dict.fromkeys(session_ids)), **options)


def _check_new_session_options(session_ids: tuple[str, ...], options: dict[str, Any]) -> None:
    if session_ids:
        raise click.UsageError(
            f"Unexpected argument {session_ids[0]!r} with --agent. Write a router as app:router, and repeat --file."
        )
    if not (options["agent"].strip() and options["environment"] and options["message"]):
        raise click.UsageError("A new session needs --agent ID, --environment ID and -m TEXT.")
    if options["stay"]:
        raise click.UsageError("--agent runs one turn. Omit --stay.")
    if options["no_save"] and options["output_directory"]:
        raise click.UsageError("Pass --no-save or --output-directory, not both.")
    if len(dict(options["metadata"])) < len(options["metadata"]):
        raise click.UsageError("--metadata has the same key twice.")


@main.command("watch")
@_session_argument
@_stay_option
@click.option("--plain", is_flag=True, help="Print lines, as when piped, instead of the live view.")
@_timeout_option
@_json_option
def handle_watch_command(**options: Any) -> None:
    """Show the progress of a session. Sends nothing."""
    run_command(watch_session, **options)


@main.command("threads")
@_session_argument
@_json_option
def handle_threads_command(**options: Any) -> None:
    """List a session's threads."""
    run_command(control.list_threads, **options)


@main.command("send")
@_session_argument
@click.argument("text", type=_parse_message)
@click.option("--wait", is_flag=True, help="Print the reply, and exit with the outcome's status. Answers no call.")
@_timeout_option
@_json_option
def handle_send_command(**options: Any) -> None:
    """Send a message. With - as TEXT, read it from stdin."""
    if options["timeout"] and not options["wait"]:
        raise click.UsageError("--timeout needs --wait.")
    run_command(control.send_message, **options)


@main.command("interrupt")
@_session_argument
@_thread_option
def handle_interrupt_command(**options: Any) -> None:
    """Stop a session's work, or one thread's."""
    run_command(control.interrupt_session, **options)


@main.command("archive")
@_session_argument
@_thread_option
@click.option("--interrupt", is_flag=True, help="Stop it first if it is working.")
def handle_archive_command(**options: Any) -> None:
    """End a session, or one subagent, permanently."""
    run_command(control.archive_session, **options)


@main.group("approvals")
def approvals_group() -> None:
    """List and answer escalated calls and questions."""


def _add_listing_options[F: Callable[..., None]](command: F) -> F:
    options = [
        click.option("--session", "session_id", metavar="SESSION", help="Only this session's requests."),
        click.option("--external-id", help="Only those of the session with this external id."),
        click.option("--tool", help="Only calls to this tool."),
        click.option("--search", metavar="WORDS", help="Only requests that contain all these words."),
        click.option("--limit", type=click.IntRange(min=1), help="At most this many."),
        click.option("--after", metavar="REQUEST", help="Continue after this request."),
        _store_option,
        _inbox_name_option,
        _json_option,
    ]
    for add_option in reversed(options):
        command = add_option(command)
    return command


@approvals_group.command("list")
@_add_listing_options
def handle_approvals_list_command(**options: Any) -> None:
    """Show each pending request in full."""
    run_command(print_requests, **options)


@approvals_group.command("allow")
@_request_argument
@click.option("--for-session", is_flag=True, help="Also allow the session's later calls with identical input.")
@click.option("--change", "changes", metavar="JSON", help="Run with these fields of the input replaced.")
@click.option("--input-version", default=0, help="The version that you reviewed, if someone has changed the input.")
@_by_option
@_store_option
@_inbox_name_option
def handle_approvals_allow_command(**options: Any) -> None:
    """Allow a call."""
    run_command(allow_request, **options)


@approvals_group.command("deny")
@_request_argument
@click.argument("reason", default="")
@_by_option
@_store_option
@_inbox_name_option
def handle_approvals_deny_command(**options: Any) -> None:
    """Deny a call. The agent reads the reason."""
    run_command(deny_request, **options)


@approvals_group.command("answer")
@_request_argument
@click.argument("text")
@_by_option
@_store_option
@_inbox_name_option
def handle_approvals_answer_command(**options: Any) -> None:
    """Answer a question."""
    run_command(answer_question, **options)


@approvals_group.command("history")
@_add_listing_options
def handle_approvals_history_command(**options: Any) -> None:
    """List resolved requests, by default the last 100."""
    run_command(print_history, **options)


@approvals_group.command("grants")
@_add_listing_options
def handle_approvals_grants_command(**options: Any) -> None:
    """List the allows that cover the rest of a session."""
    run_command(print_grants, **options)


@approvals_group.command("revoke")
@_request_argument
@_by_option
@_store_option
@_inbox_name_option
def handle_approvals_revoke_command(**options: Any) -> None:
    """Revoke a session grant."""
    run_command(revoke_grant, **options)


@main.group("policy")
def policy_group() -> None:
    """Check, explain and test a policy, with no session."""


@policy_group.command("check")
@click.argument("files", metavar="FILE...", type=_FILE_PATH, nargs=-1, required=True)
@_workdir_option
@click.option("--strict", is_flag=True, help="Exit with 1 if an entry is skipped or changed.")
@_json_option
def handle_policy_check_command(**options: Any) -> None:
    """Load a policy or Claude Code's settings, and list the entries that do not apply as written."""
    run_command(policies.check_policy, graceful=False, **options)


@policy_group.command("explain")
@click.argument("file", type=_FILE_PATH)
@click.argument("call")
@click.option("--input", default="{}", metavar="JSON", help="The call's input, as a JSON object.")
@click.option("--agent", default="", help="The name of the agent that calls.")
@click.option("--in-run", is_flag=True, help="The call comes from a workflow run.")
@_workdir_option
@_json_option
def handle_policy_explain_command(**options: Any) -> None:
    """Show how a CALL, such as 'Bash(git push)', is decided."""
    run_command(policies.explain_call, graceful=False, **options)


@policy_group.command("test")
@click.argument("file", type=_FILE_PATH)
def handle_policy_test_command(file: Path) -> None:
    """Check a policy against its [examples] table."""
    run_command(policies.check_examples, file, graceful=False)


@main.command("record")
@_session_argument
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@_thread_option
@click.option("--wait", is_flag=True, help="Continue until the turn's outcome.")
@_stay_option
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
def handle_record_command(**options: Any) -> None:
    """Save a session's events as JSON Lines.

    FILE is created with mode 0600. With - as FILE, print them.
    """
    if options["thread"] and (options["wait"] or options["stay"]):
        raise click.UsageError("--thread saves the history so far. Omit --wait and --stay.")
    run_command(record_session, **options)


@main.command("replay")
@click.argument("arguments", metavar="[MODULE:ROUTER] PATH...", nargs=-1, required=True)
@_policy_option
@click.option("--against", metavar="BASELINE", help="A policy file or MODULE:ROUTER to compare with.")
@_workdir_option
@click.option("--provide", metavar="MODULE:NAME", multiple=True, help="An object for ctx.get. Can be repeated.")
@click.option(
    "--metadata", type=_parse_metadata_item, multiple=True, metavar="KEY=VALUE", help="For sessions that lack KEY."
)
@click.option("--calls/--summary", "lists_calls", default=None, help="List each call. Default for one recording.")
@click.option("--run-tools", is_flag=True, help="Run the router's tools.")
@click.option("--run-observers", is_flag=True, help="Run its observers, including any audit log.")
@click.option("--check", is_flag=True, help="Exit with 10 if a decision differs from the recorded or baseline one.")
@click.option("--timeout", type=_parse_seconds, default=10, metavar="SECONDS", help="Timeout per call. Default: 10.")
@_json_option
def handle_replay_command(**options: Any) -> None:
    """Report how recorded calls would be decided.

    Each PATH is a recording, an audit log or a directory of them. Prints the shares allowed, escalated and denied,
    the changes against a baseline, and the rules that would remove most escalations.
    Nothing is sent or saved, and no user is prompted.
    """
    run_replay(**options)


@main.command("simulate")
@click.argument("script_name", metavar="[MODULE:SCRIPT]", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="Defaults to a free port.")
@click.option(
    "--pace", type=click.FloatRange(0), default=1, metavar="FACTOR", help="Scale the built-in script's delays."
)
@_json_option
def handle_simulate_command(script_name: str | None, pace: float, **options: Any) -> None:
    """Serve the simulator on loopback. Needs no key.

    Every agent answers each message by running SCRIPT, or a built-in script that prepares a release.
    """
    script = load_script(script_name) if script_name else ReleaseScript(pace).run_coordinator
    run_command(serve_simulator, script, until_stopped=True, **options)
