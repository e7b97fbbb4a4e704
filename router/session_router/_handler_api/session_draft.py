"""`SessionDraft`, the argument of a `Router.before_create` hook."""

from collections.abc import Mapping
from typing import Any

from attrs import field, frozen


@frozen(kw_only=True)
class SessionDraft:
    """A session that is about to be created.

    Attributes:
        agent: The agent's configuration, with the router's tools and the full definition of each predefined subagent.
        metadata: The session's metadata.
        title: The session's title, if it has one.
        external_id: The id that was passed to `Service.get_or_create_session`, if that creates the session.
    """

    agent: Mapping[str, Any] = field(repr=False)
    metadata: Mapping[str, str] = field(repr=False)
    title: str | None = field(repr=False)
    external_id: str | None

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The session's tools, as in an agent's `tools`. A hook changes this list in place."""
        tools: list[dict[str, Any]] = self.agent["tools"]
        return tools
