"""The nested objects of events. Their `type` fields are plain strings, because the API adds new values."""

import base64
from typing import Any, Self

from ._record import Record


class Block(Record):
    """One block of content: `text`, `image`, `document`, `search_result`, `redacted` or a newer type.

    Attributes:
        type: The object's type, as the API names it.
        text: The text of a `text` block.
        source: The source of an image, document or search result.
        title: The title of a document or search result.
        context: Information about a document, for the model.
        content: The nested content of a search result.
        citations: The block's citations, or its citation settings.
    """

    type: str
    text: str | None = None
    source: dict[str, Any] | str | None = None
    title: str | None = None
    context: str | None = None
    content: Any = None
    citations: Any = None

    @classmethod
    def image(
        cls, data: bytes | None = None, media_type: str = "image/png", *, url: str = "", file_id: str = ""
    ) -> Self:
        """Create an image block.

        Args:
            data: The image's bytes.
            media_type: The media type of `data`.
            url: The image's URL.
            file_id: The id of an uploaded file.

        Raises:
            ValueError: Not exactly one of `data`, `url` and `file_id` is non-empty.
        """
        return cls(type="image", source=_build_source(data, media_type, url, file_id))

    @classmethod
    def document(
        cls,
        data: bytes | str | None = None,
        media_type: str = "application/pdf",
        *,
        url: str = "",
        file_id: str = "",
        title: str | None = None,
        context: str | None = None,
    ) -> Self:
        """Create a document block.

        Args:
            data: The document's bytes, or its plain text.
            media_type: The media type of `data`, if that is bytes.
            url: The document's URL.
            file_id: The id of an uploaded file.
            title: The document's title.
            context: Information about the document, for the model.

        Raises:
            ValueError: Not exactly one of `data`, `url` and `file_id` is non-empty.
        """
        source = _build_source(data, media_type, url, file_id)
        return cls(type="document", source=source, title=title, context=context)


def _build_source(data: bytes | str | None, media_type: str, url: str, file_id: str) -> dict[str, Any]:
    if sum(map(bool, (data, url, file_id))) != 1:
        raise ValueError("Pass exactly one of data, url and file_id, with a non-empty value.")
    if isinstance(data, str):
        return {"type": "text", "media_type": "text/plain", "data": data}
    if data:
        return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "url", "url": url} if url else {"type": "file", "file_id": file_id}


class StopReason(Record):
    """Why a session or thread became idle.

    Attributes:
        type: The reason, such as `end_turn` or `requires_action`.
        event_ids: The ids of the calls that require action. The list can be early, stale or truncated.
    """

    type: str
    event_ids: tuple[str, ...] = ()


class StopDetails(Record):
    """The details of a refusal.

    Attributes:
        type: The object's type, as the API names it.
        category: The refusal's category.
        explanation: The refusal's explanation.
    """

    type: str = ""
    category: str | None = None
    explanation: str | None = None


class RetryStatus(Record):
    """Whether the server retries after an error: `retrying`, `exhausted` or `terminal`.

    Attributes:
        type: The object's type, as the API names it.
    """

    type: str


class ErrorDetail(Record):
    """An error inside a session or a workflow run.

    Attributes:
        type: The object's type, as the API names it.
        message: The error message.
        retry_status: Whether the server retries.
        mcp_server_name: The MCP server's name.
        credential_id: The credential that the error concerns.
        vault_id: The vault that the error concerns.
        repository_url: The repository that the error concerns.
        event_id: The event that the error concerns.
        content_index: The index of the content block that the error concerns.
    """

    type: str
    message: str = ""
    retry_status: RetryStatus | None = None
    mcp_server_name: str | None = None
    credential_id: str | None = None
    vault_id: str | None = None
    repository_url: str | None = None
    event_id: str | None = None
    content_index: int | None = None


class Money(Record):
    """An amount of money, in the API's format.

    Attributes:
        amount: Normally a string of whole cents.
        currency: The currency code.
    """

    amount: str
    currency: str = "USD"


class Budget(Record):
    """A limit on a session's cost at list prices.

    Attributes:
        type: The object's type, as the API names it.
        max_list_cost: The limit.
    """

    type: str = "limit"
    max_list_cost: Money | None = None


class ModelUsage(Record):
    """The token counts of one model request.

    Attributes:
        input_tokens: The number of input tokens.
        output_tokens: The number of output tokens.
        cache_creation_input_tokens: The number of input tokens written to the prompt cache.
        cache_read_input_tokens: The number of input tokens read from the prompt cache.
        speed: The inference speed mode.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    speed: str | None = None


class UsageSnapshot(Record):
    """A session's or thread's cumulative usage, as the API reports it.

    Attributes:
        input_tokens: The number of input tokens.
        output_tokens: The number of output tokens.
        cache_read_input_tokens: The number of input tokens read from the prompt cache.
        cache_creation: The numbers of tokens written to the prompt cache, by cache lifetime.
        server_tool_use: The request counts of server tools.
        active_seconds: The time spent running.
        list_cost: The cost at list prices.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation: dict[str, int | None] | None = None
    server_tool_use: dict[str, int | None] | None = None
    active_seconds: float | None = None
    list_cost: Money | None = None


class Rubric(Record):
    """The criteria by which an outcome is graded: text, or an uploaded file.

    Attributes:
        type: The object's type, as the API names it.
        content: The text of a text rubric.
        file_id: The id of the uploaded file.
    """

    type: str
    content: str | None = None
    file_id: str | None = None


class DeclaredPhase(Record):
    """A phase that a workflow run declares when it is created.

    Attributes:
        id: The phase's id.
        name: The phase's name.
        description: The phase's description.
    """

    id: str
    name: str = ""
    description: str | None = None


class RunResult(Record):
    """How a workflow run ended: `completed`, `stopped` or `error`.

    Attributes:
        type: The object's type, as the API names it.
        error: The error's details.
    """

    type: str
    error: ErrorDetail | None = None


class Previewed(Record):
    """The event that a preview will become.

    Attributes:
        type: The object's type, as the API names it.
        id: The event's id.
    """

    type: str
    id: str


class Delta(Record):
    """A chunk of a previewed message.

    Attributes:
        type: The object's type, as the API names it.
        index: The index of the content block that the chunk belongs to.
        content: The chunk.
    """

    type: str = "content_delta"
    index: int | None = None
    content: Block
