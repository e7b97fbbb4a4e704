"""Records a `chat` span for each reply that a conversation requests."""

from collections.abc import Awaitable, Callable

from .._tracing import get_tracer, open_span
from .reply import Reply


async def trace_reply(request_reply: Callable[[], Awaitable[Reply]], model: str, conversation_id: str) -> Reply:
    if (tracer := get_tracer()) is None:
        return await request_reply()
    attributes = {"gen_ai.request.model": model, "gen_ai.conversation.id": conversation_id}
    with open_span(tracer, "chat", model, attributes, is_remote=True) as span:
        reply = await request_reply()
        usage = reply.usage
        cached_tokens = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        span.set_attributes(
            {
                "gen_ai.response.id": reply.id,
                "gen_ai.response.model": reply.model,
                "gen_ai.response.finish_reasons": [reply.stop_reason],
                "gen_ai.usage.input_tokens": usage.input_tokens + cached_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation_input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
            }
        )
        return reply
