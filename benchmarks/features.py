"""The rows of the scaling table: features whose total cost must be linear in `count`."""

from collections.abc import Callable
from functools import partial

from attrs import evolve, frozen

from .feature_measures import (
    CostsByUnit,
    RunContext,
    measure_attach,
    measure_calls,
    measure_conversation,
    measure_followed_threads,
    measure_handlers,
    measure_inbox,
    measure_inbox_reads,
    measure_long_session,
    measure_policy,
    measure_previews,
    measure_readers,
    measure_replay_command,
    measure_run_command,
    measure_scenario,
    measure_service,
    measure_threads,
    measure_watch_command,
)
from .scenarios import SCENARIOS

BACKENDS = ("asyncio", "trio")


@frozen
class Feature:
    title: str
    measure: Callable[[RunContext, int], CostsByUnit]
    counts: tuple[int, ...] = (1, 10, 100, 1000)
    backends: tuple[str, ...] = BACKENDS
    round_count: int = 3
    needs_warm_up: bool = True
    target_ms: float | None = None
    """The maximum cost at the largest count, on asyncio."""


def _build_store_features(name: str, title: str, measure: Callable[..., CostsByUnit], **options) -> dict[str, Feature]:
    """Return a row for each store. Only SQLite's has the target."""
    sqlite_feature = Feature(f"{title}, SQLite", partial(measure, uses_postgres=False), round_count=1, **options)
    postgres_feature = evolve(
        sqlite_feature, title=f"{title}, PostgreSQL", measure=partial(measure, uses_postgres=True), target_ms=None
    )
    return {name: sqlite_feature, f"{name}-postgres": postgres_feature}


_INTERFACE_TITLES = {
    "attach": "attach",
    "sqlite": "`Service` on SQLite",
    "postgres": "`Service` on PostgreSQL",
    "conversation": "conversation",
}

FEATURES = {
    "handlers": Feature("Handlers of other types", partial(measure_handlers, filters_by_agent=False)),
    "filtered-handlers": Feature("Handlers of other agents", partial(measure_handlers, filters_by_agent=True)),
    "threads": Feature("Threads that report", measure_threads),
    "asks": Feature("Threads that ask at once", partial(measure_calls, is_custom=False)),
    "tools": Feature("Threads that call a tool at once", partial(measure_calls, is_custom=True)),
    "policy": Feature("Rules in a policy, with 25 asks at once", measure_policy, (10, 100, 1000)),
    "previews": Feature("Steps in a message's preview", measure_previews, (100, 1000, 10_000)),
    "followed": Feature("Followed threads, 20 messages each", measure_followed_threads, (10, 100, 1000)),
    "long-session": Feature("Events through one session", measure_long_session, (50_000, 500_000), round_count=1),
    "attach": Feature(
        "Events in the history at an attach", partial(measure_attach, workload="traffic"), (10_000, 100_000)
    ),
    "results-missing": Feature(
        "The same, with children's results missing",
        partial(measure_attach, workload="results_missing"),
        (10_000, 100_000),
    ),
    "inbox": Feature("Requests waiting in the inbox", measure_inbox, (10, 100, 1000), target_ms=1.5),
    "inbox-batch": Feature(
        "The same, allowed concurrently", partial(measure_inbox, is_concurrent=True), (100, 1000), round_count=1
    ),
    **_build_store_features("inbox-reads", "Requests in a listed inbox", measure_inbox_reads, counts=(50, 500)),
    **_build_store_features(
        "service", "Sessions that a `Service` serves and parks", measure_service, counts=(50, 500), target_ms=6
    ),
    **_build_store_features("readers", "Readers of one session", measure_readers, counts=(50, 500)),
    "conversation": Feature("Turns of a stored conversation", measure_conversation, (100, 1000), target_ms=1.5),
    **{
        f"{name}-{interface}": Feature(
            f"{scenario.title}, {_INTERFACE_TITLES[interface]}",
            partial(measure_scenario, scenario=scenario, interface=interface),
            (3, 30),
            round_count=1,
            needs_warm_up=False,
        )
        for name, scenario in SCENARIOS.items()
        for interface in scenario.interfaces
    },
    "run": Feature("Files in `run --agent`", measure_run_command, (5, 50), ("asyncio",), round_count=1),
    "replay": Feature(
        "Events in `replay --policy`", measure_replay_command, (2000, 20_000), ("asyncio",), round_count=1
    ),
    "watch": Feature("Events in `watch --json`", measure_watch_command, (10_000, 100_000), ("asyncio",), round_count=1),
}
