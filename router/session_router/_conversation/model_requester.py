"""Requests one reply: continues the server's thread if possible, and otherwise sends the full history."""

import anyio
from attrs import define, evolve, field

from .._handler_api.content import JsonObject
from .._http.bodies import MessagesBody
from .._http.client import Client, get_requester
from .._logging import Log
from ..errors import APIError
from .event_emitter import EventEmitter
from .gateway_detection import count_input_tokens, count_thread_tokens, is_verifiable
from .message_history import MessageHistory, ThreadPosition
from .repairs import propose_repairs
from .reply import DISCARDED_STOP_REASONS, PAUSED_STOP_REASONS, Reply, ReplyAssembler
from .request_settings import RequestSettings

_THREADS_BETA = "message-threads-2026-08-12"
_THREAD_TTL_SECONDS = 300.0
_UNSUPPORTED_CODE = "thread_unsupported_request"
_LOST_THREAD_CODES = ("thread_not_found", "thread_fingerprint_mismatch")
_ALREADY_CONTINUED_CODES = ("thread_already_continued", "thread_continue_in_flight")


@define
class Traffic:
    """Counters of what one `Conversation` object has sent. They are updated in place."""

    requests: int = 0
    """The number of requests, including retries."""
    bytes_sent: int = 0
    """The total size of the request bodies, including failed attempts."""
    replays: list[str] = field(factory=list)
    """The reason for each time that the history was sent to a new thread."""
    unthreaded: str | None = None
    """Why requests are sent without a thread: `disabled`, `unsupported`, `ignored` or `lost_repeatedly`."""


class ModelRequester:
    def __init__(self, client: Client, log: Log, *, threads: bool) -> None:
        self._client = client
        self._log = log
        self._has_replaced_lost_thread = False
        self._fingerprint = ""
        self.traffic = Traffic(unthreaded=None if threads else "disabled")

    def enable_threads(self) -> None:
        """Enable threads again after a change that may have removed the reason for disabling them."""
        if self.traffic.unthreaded != "disabled":
            self.traffic.unthreaded = None
            self._has_replaced_lost_thread = False

    async def request_reply(
        self, history: MessageHistory, settings: RequestSettings, new_messages: list[bytes], emitter: EventEmitter
    ) -> Reply:
        """Send `new_messages` and add them and the reply to `history`. On an error, add nothing."""
        if self._fingerprint != settings.fingerprint:
            self._fingerprint = settings.fingerprint
            self.enable_threads()
        history.update_prefix_hash(settings.prefix_hash)
        if history.position and history.position.fingerprint != settings.fingerprint:
            history.discard_thread("changed")
        elif history.position and anyio.current_time() - history.renewed_at >= _THREAD_TTL_SECONDS:
            history.discard_thread("expired")
        if new_messages:
            history.cancel_server_calls()
        try:
            return await self._fetch_reply(history, settings, new_messages, emitter)
        except APIError as error:
            for repaired in propose_repairs(history, error):
                try:
                    reply = await self._fetch_reply(repaired, settings, new_messages, emitter)
                except APIError as repair_error:
                    if repair_error.status not in (error.status, 400):
                        raise
                else:
                    self._log.warning("removed content that the API rejected", request=error.request_id)
                    history.restore_from(repaired)
                    return reply
            raise

    async def _fetch_reply(
        self, history: MessageHistory, settings: RequestSettings, new_messages: list[bytes], emitter: EventEmitter
    ) -> Reply:
        position = history.position
        is_conclusive = position is not None and (
            position.is_verified
            or is_verifiable(history.messages[position.length :] + new_messages, position.min_tokens)
        )
        # Without its thread, a continue that has only results, or no messages, is an invalid request.
        requires_thread = position is not None and (len(history.messages) > position.length or not new_messages)
        if position and not (is_conclusive or (requires_thread and position.min_tokens)):
            history.discard_thread("unverified")
        was_rejected = False
        while True:  # each recovery falls back one level: continue, then create, then no thread
            position = history.position
            try:
                reply, assembler = await self._send_request(history, settings, new_messages, emitter)
            except APIError as error:
                if self._recover_thread(history, error.code):
                    continue
                if not (position and requires_thread and not position.is_verified and error.status == 400):
                    raise
                was_rejected = True
                history.discard_thread("unverified")
                continue
            if position and reply.stop_reason != "refusal":  # a refusal may report no usage
                if count_input_tokens(reply, assembler) <= position.min_tokens:
                    self._disable_ignored_threads(history)
                    continue
                history.position = evolve(position, is_verified=is_conclusive)
            if was_rejected:
                self._disable_ignored_threads(history)
            self._has_replaced_lost_thread = history.position is None and history.replay_reason in _LOST_THREAD_CODES
            self._record_reply(history, settings, new_messages, reply, assembler)
            return reply

    def _disable_ignored_threads(self, history: MessageHistory) -> None:
        history.discard_thread("history")
        self.traffic.unthreaded = "ignored"
        self._log.warning("continuing without message threads", reason="the server or a gateway ignores `thread`")

    async def _send_request(
        self, history: MessageHistory, settings: RequestSettings, new_messages: list[bytes], emitter: EventEmitter
    ) -> tuple[Reply, ReplyAssembler]:
        traffic = self.traffic
        position = None if traffic.unthreaded else history.position
        betas = settings.betas if traffic.unthreaded else (*settings.betas, _THREADS_BETA)
        body = settings.build_body(is_create=position is None, container_id=history.metadata.container_id)
        if position:
            body["thread"] = {"type": "continue", "previous_message_id": position.message_id}
        elif not traffic.unthreaded:
            body["thread"] = {"type": "create"}
            if history.replay_reason:
                traffic.replays.append(history.replay_reason)
                self._log.info("sending the history to a new thread", reason=history.replay_reason)
        messages = history.build_request_messages(
            new_messages, position.length if position else 0, settings.max_message_breakpoints
        )
        content = MessagesBody(body, messages)
        assemblers: list[ReplyAssembler] = []

        def start_attempt() -> ReplyAssembler:
            traffic.requests += 1
            traffic.bytes_sent += content.size
            emitter.abandon_request()
            assemblers.append(ReplyAssembler(emitter.emit_request_start, emitter.emit_text_delta))
            return assemblers[-1]

        try:
            return await get_requester(self._client).stream_reply(content, betas, start_attempt), assemblers[-1]
        except BaseException:
            emitter.abandon_request()
            raise

    def _recover_thread(self, history: MessageHistory, code: str | None) -> bool:
        """Update the thread state for the error `code`. Return whether to retry the request."""
        is_continuing = history.position is not None
        if self.traffic.unthreaded or not (
            code == _UNSUPPORTED_CODE or (is_continuing and code in _LOST_THREAD_CODES + _ALREADY_CONTINUED_CODES)
        ):
            return False
        history.discard_thread(code or "")
        # If the replacement of a lost thread is lost too, the history may be too large for the server to store.
        if code == _UNSUPPORTED_CODE or (code in _LOST_THREAD_CODES and self._has_replaced_lost_thread):
            self.traffic.unthreaded = "unsupported" if code == _UNSUPPORTED_CODE else "lost_repeatedly"
            self._log.warning("continuing without message threads", reason=self.traffic.unthreaded)
        return True

    def _record_reply(
        self,
        history: MessageHistory,
        settings: RequestSettings,
        new_messages: list[bytes],
        reply: Reply,
        assembler: ReplyAssembler,
    ) -> None:
        if reply.stop_reason in DISCARDED_STOP_REASONS:
            history.drop_paused_reply()
            history.metadata.is_turn_ended = True
            history.discard_thread(reply.stop_reason)
            return
        content = assembler.select_reusable_blocks(reply)
        metadata = history.metadata
        history.messages += new_messages
        if content:
            history.add_message("assistant", content)
        history.remove_sent_breakpoints()
        metadata.is_paused = reply.stop_reason in PAUSED_STOP_REASONS
        metadata.is_turn_ended = not (content or metadata.is_paused)
        metadata.malformed_call_ids = sorted(assembler.malformed_call_ids)
        metadata.maybe_started_call_ids = []
        metadata.container_id = (reply.raw.get("container") or {}).get("id") or metadata.container_id
        if self.traffic.unthreaded:
            history.discard_thread("history")
        elif _is_fallback(reply.raw["usage"]):  # the server does not store a fallback model's reply
            history.discard_thread("fallback")
        elif reply.stop_reason == "compaction":
            history.discard_thread("compaction")
        elif (
            not content
            or len(content) < len(reply.content)
            or assembler.malformed_call_ids
            or assembler.has_incomplete_block
        ):
            history.discard_thread("incomplete_reply")  # the server's copy is missing or differs from `content`
        else:
            position = history.position or ThreadPosition(
                "", 0, settings.fingerprint, count_thread_tokens(reply, assembler)
            )
            history.position = evolve(position, message_id=reply.id, length=len(history.messages))
            history.renewed_at = anyio.current_time()
            history.replay_reason = ""


def _is_fallback(usage: JsonObject) -> bool:
    return any(step.get("type") == "fallback_message" for step in usage.get("iterations") or ())
