"""`python -m benchmarks`: compare the router with the SDK and print a Markdown table."""

import gc
import logging
import math
import statistics
from collections import deque

import click

from .harness import WARM_UP_SIZE, format_number, isolate_environment, print_header, print_row, run_server, size_option
from .measures import Measurement
from .rows import ROWS, Row
from .sides import Side


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--rounds", type=click.IntRange(1), help="Trials of each side. The default is 5, or fewer in slow rows.")
@size_option
def main(rows: tuple[str, ...], rounds: int | None, size: float) -> None:
    """Measure the rows named, or all of them."""
    gc.freeze()  # so that garbage collection during a trial does not traverse the other sides' modules
    # The recorded sessions call tools that the benchmark's router does not define.
    logging.getLogger("session_router").addFilter(lambda record: "no tool for this call" not in record.getMessage())
    print_header(
        ["session-router", "anthropic", "httpx", "httpx-aiohttp"],
        "Medians, with the lowest and highest in brackets." + (f" At {size:g} of the size." if size != 1 else ""),
        ["Job", "Side", "Figure", "Against the SDK", "Target", "Requests"],
    )
    with isolate_environment(), run_server() as url:
        for name in rows or ROWS:
            row = ROWS[name]
            if row.skip_reason:
                print_row(row.title, f"Skipped: {row.skip_reason}", "", "", "", "")
                continue
            with row.network(url) as row_url:
                if size > WARM_UP_SIZE:
                    _measure_row(row, row_url, 1, WARM_UP_SIZE)
                _print_results(row, _measure_row(row, row_url, rounds or row.round_count, size))


def _measure_row(row: Row, url: str, round_count: int, size: float) -> dict[Side, list[Measurement]]:
    """Measure each side once per round, rotating the order so that no side always runs first."""
    results: dict[Side, list[Measurement]] = {side: [] for side in row.targets}
    sides = deque(row.targets)
    for _ in range(round_count):
        for side in sides:
            try:
                results[side].append(row.measure(url, side, size))
            except Exception as error:
                error.add_note(f"{row.title}: {side.name}")
                raise
        sides.rotate()
    return results


def _print_results(row: Row, results: dict[Side, list[Measurement]]) -> None:
    title = row.title
    baseline = None
    for side, measurements in results.items():
        values = [measurement.value for measurement in measurements]
        median = statistics.median(values)
        baseline = baseline or median
        speedup = median / baseline if row.is_rate else baseline / median
        value_cell = format_number(median)
        speedup_cell = f"{format_number(speedup)}x"
        if math.isinf(median):
            value_cell = "blocks"
            speedup_cell = ""
        elif len(values) > 1:
            value_cell += f" ({format_number(min(values))} to {format_number(max(values))})"
        target = row.targets[side]
        target_cell = f"{target:g}x: {'met' if speedup >= target else '**missed**'}" if target else ""
        request_count = statistics.median_low(measurement.request_count for measurement in measurements)
        print_row(title, side.name, value_cell, speedup_cell, target_cell, f"{request_count:,}")
        title = ""


if __name__ == "__main__":
    main()
