"""Measures the accuracy of the duration that `plan` estimates after a trial run on 1% of the rows."""

import json
from pathlib import Path
from statistics import median

from .context import Context, Scenario, run_job
from .copy import CopyBenchmark
from .measure import print_table, run_timed
from .register import RegisterBenchmark
from .servers import start_demo_api


def estimate_and_run(job: Path, row_count: int) -> tuple[float, float]:
    """After a 1% trial run, returns the estimated and the actual seconds for the remaining rows."""
    run_timed(["rowferry", "run", job, "--limit", row_count // 100])
    _, output = run_timed(["rowferry", "plan", job, "--json"])
    estimated_seconds = json.loads(output)["estimate"]["seconds"]
    return estimated_seconds, run_job(job, expected_done=row_count).seconds


def run_round(context: Context) -> dict[str, tuple[float, float]]:
    """Returns the estimated and the actual seconds by job name."""
    row_count = context.row_count
    benchmarks = {
        "500 per request": RegisterBenchmark(context, row_count),
        "1 per request": RegisterBenchmark(context, row_count // 4, batch=1, concurrency=16),
        "100 per request, 20 ms": RegisterBenchmark(context, row_count, batch=100, concurrency=64, latency_ms=20),
        "1 per request, 20 ms": RegisterBenchmark(context, row_count // 10, batch=1, concurrency=256, latency_ms=20),
    }
    durations = {}
    for name, benchmark in benchmarks.items():
        database = benchmark.prepare_databases()
        with start_demo_api(*benchmark.build_api_options()) as api:
            durations[name] = estimate_and_run(benchmark.create_job(database, api), benchmark.row_count)
    copy = CopyBenchmark(context, context.target)
    database = copy.prepare_databases()
    durations["copy"] = estimate_and_run(copy.create_job(database), row_count)
    return durations


def measure_accuracy(context: Context) -> None:
    """the estimate after a 1% trial run, and the actual duration"""
    rounds = [run_round(context) for _ in range(context.round_count)]
    table = []
    for name in rounds[0]:
        pairs = [durations[name] for durations in rounds]
        median_estimate = median(estimate for estimate, _ in pairs)
        median_actual = median(actual for _, actual in pairs)
        errors = [estimate / actual - 1 for estimate, actual in pairs]
        error_range = f"{min(errors):+.0%} to {max(errors):+.0%}"
        table.append(
            [name, f"{median_estimate:.1f} s", f"{median_actual:.1f} s", f"{median(errors):+.0%}", error_range]
        )
    print_table(["Job", "Estimate", "Actual", "Error", "Range"], table)


SCENARIOS: dict[str, Scenario] = {"plan": measure_accuracy}
