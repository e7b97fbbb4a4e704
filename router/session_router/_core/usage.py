"""Token counts, from the server's totals and from the sum of the model requests."""

from attrs import define, field, frozen

from ..events import ModelUsage, Money, UsageSnapshot
from .checkpoint_types import UsageCheckpoint


@frozen(kw_only=True)
class Usage:
    """The cumulative usage of a session or thread."""

    input_tokens: int = 0
    """Input tokens that were neither read from nor written to the prompt cache."""
    output_tokens: int = 0
    """Generated tokens."""
    cache_creation_input_tokens: int = 0
    """Input tokens that were written to the prompt cache."""
    cache_read_input_tokens: int = 0
    """Input tokens that were read from the prompt cache."""
    list_cost: Money | None = None
    """The cost at list prices that the server last reported, if any."""
    active_seconds: float | None = None
    """The active time that the server last reported, if any."""


@define
class UsageMeter:
    """Returns the greater of the reported and the summed count, because either can lag and neither overcounts."""

    _input_tokens: int = 0
    _output_tokens: int = 0
    _cache_creation_tokens: int = 0
    _cache_read_tokens: int = 0
    _reported_totals: UsageSnapshot = field(factory=UsageSnapshot)

    @classmethod
    def from_checkpoint(cls, checkpoint: UsageCheckpoint) -> UsageMeter:
        return cls(
            checkpoint.input_tokens,
            checkpoint.output_tokens,
            checkpoint.cache_creation_tokens,
            checkpoint.cache_read_tokens,
            checkpoint.reported_totals,
        )

    def export_checkpoint(self) -> UsageCheckpoint:
        return UsageCheckpoint(
            self._input_tokens,
            self._output_tokens,
            self._cache_creation_tokens,
            self._cache_read_tokens,
            self._reported_totals,
        )

    def add_request(self, request: ModelUsage) -> None:
        self._input_tokens += request.input_tokens
        self._output_tokens += request.output_tokens
        self._cache_creation_tokens += request.cache_creation_input_tokens
        self._cache_read_tokens += request.cache_read_input_tokens

    def record_totals(self, totals: UsageSnapshot | None) -> None:
        if totals and (totals.output_tokens or 0) >= (self._reported_totals.output_tokens or 0):
            self._reported_totals = totals

    def get_usage(self) -> Usage:
        totals = self._reported_totals
        cache_creation = sum(tokens or 0 for tokens in (totals.cache_creation or {}).values())
        return Usage(
            input_tokens=max(self._input_tokens, totals.input_tokens or 0),
            output_tokens=max(self._output_tokens, totals.output_tokens or 0),
            cache_creation_input_tokens=max(self._cache_creation_tokens, cache_creation),
            cache_read_input_tokens=max(self._cache_read_tokens, totals.cache_read_input_tokens or 0),
            list_cost=totals.list_cost,
            active_seconds=totals.active_seconds,
        )
