"""`python -m benchmarks.scaling`: print the cost per unit of work at increasing sizes."""

import itertools
import math
import statistics
from collections import defaultdict

import click
from attrs import evolve

from .feature_measures import RunContext, SharedResources
from .features import BACKENDS, FEATURES, Feature
from .harness import (
    WARM_UP_SIZE,
    format_number,
    isolate_environment,
    print_header,
    print_row,
    run_server,
    scale_count,
    size_option,
)
from .trial import TrialTimeoutError


@click.command()
@click.argument("features", nargs=-1, type=click.Choice(list(FEATURES)))
@click.option("--rounds", type=click.IntRange(1), help="Trials at each size. The default is 3, or 1 in slow rows.")
@size_option
def main(features: tuple[str, ...], rounds: int | None, size: float) -> None:
    """Measure the features named, or all of them."""
    print_header(
        ["session-router", "anyio", "trio"],
        "Medians of CPU time at each size. Growth is the last cost over the one before it, on the worse loop.",
        ["What grows", "Sizes", "Unit", *BACKENDS, "Growth", "Target"],
    )
    with isolate_environment(), run_server() as url, SharedResources() as resources:
        for name in features or FEATURES:
            feature = FEATURES[name]
            runs = [RunContext(url, backend, size, resources) for backend in feature.backends]
            if feature.needs_warm_up and size > WARM_UP_SIZE:
                for run in runs:
                    feature.measure(evolve(run, size=WARM_UP_SIZE), scale_count(feature.counts[0], WARM_UP_SIZE))
            _report_feature(feature, runs, rounds or feature.round_count, size)


def _report_feature(feature: Feature, runs: list[RunContext], round_count: int, size: float) -> None:
    """Measure `feature` for each backend and count, and print one row for each unit of cost."""
    counts = sorted({scale_count(count, size) for count in feature.counts})
    samples_by_unit: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    timed_out_cases: set[tuple[str, int]] = set()
    for _, count, run in itertools.product(range(round_count), counts, runs):
        backend = run.backend
        if (backend, count) in timed_out_cases:
            continue
        try:
            for unit, cost in feature.measure(run, count).items():
                samples_by_unit[unit][backend, count].append(cost)
        except TrialTimeoutError as error:
            if not samples_by_unit:
                raise
            click.echo(f"{feature.title}, {count:,} on {backend}, stalled: {error}.", err=True)
            timed_out_cases.add((backend, count))
    for unit, samples in samples_by_unit.items():
        samples |= {case: [math.inf] for case in timed_out_cases}
        medians = {
            backend: [statistics.median(samples[backend, count]) for count in counts] for backend in feature.backends
        }
        # A small `size` can leave only one count, and then the growth is 1.
        growth = max(costs[-1] / costs[-2] if len(costs) > 1 else 1 for costs in medians.values())
        print_row(
            feature.title,
            " / ".join(f"{count:,}" for count in counts),
            unit,
            *(" / ".join(map(format_number, medians.get(backend, ()))) for backend in BACKENDS),
            "**stalls**" if timed_out_cases else f"{growth:.2f}x",
            _format_target(feature.target_ms, medians["asyncio"][-1] / 1000),
        )


def _format_target(target_ms: float | None, cost_ms: float) -> str:
    return f"{target_ms:g} ms: {'met' if cost_ms <= target_ms else '**missed**'}" if target_ms else ""


if __name__ == "__main__":
    main()
