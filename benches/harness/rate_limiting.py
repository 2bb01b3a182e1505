"""Measures how much of an API's undeclared capacity adaptive concurrency uses, and how often it is throttled."""

from statistics import median

from .context import Context, Scenario, run_job
from .measure import print_table
from .register import RegisterBenchmark
from .servers import start_demo_api

# Long enough that converging on the limit is a small part of the run.
SECONDS_AT_CAPACITY = 30


def measure_utilization(context: Context, capacity: int, *api_options: str) -> None:
    row_count = min(context.row_count, capacity * SECONDS_AT_CAPACITY)
    benchmark = RegisterBenchmark(context, row_count, batch=1, concurrency=None)
    rates = []
    throttled_ratios = []
    for _ in range(context.round_count):
        database = benchmark.prepare_databases()
        with start_demo_api(*api_options) as api:
            sample = run_job(benchmark.create_job(database, api), expected_done=row_count)
            rates.append(row_count / sample.seconds)
            benchmark.check_result(database, api)
            stats = api.fetch_api_stats()
            throttled_ratios.append(stats.refused / stats.requests)
    rate = median(rates)
    throttled = median(throttled_ratios)
    print_table(
        ["Rows", "Capacity/s", "Rows/s", "Utilization", "Throttled"],
        [[f"{row_count:,}", f"{capacity:,}", f"{rate:,.0f}", f"{rate / capacity:.1%}", f"{throttled:.2%}"]],
    )


def measure_concurrency_limit(context: Context) -> None:
    """an undeclared limit of 64 concurrent requests, at 50 ms latency"""
    measure_utilization(context, 64 * 1000 // 50, "--max-concurrent=64", "--latency-ms=50")


def measure_rate_limit(context: Context) -> None:
    """an undeclared limit of 2,000 requests per second"""
    measure_utilization(context, 2000, "--max-rate=2000")


def measure_retry_after(context: Context) -> None:
    """the same, with Retry-After: 1 on each throttled response"""
    measure_utilization(context, 2000, "--max-rate=2000", "--retry-after=1")


SCENARIOS: dict[str, Scenario] = {
    "pace-concurrency": measure_concurrency_limit,
    "pace-rate": measure_rate_limit,
    "pace-retry-after": measure_retry_after,
}
