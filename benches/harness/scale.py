"""Measures memory, throughput stability, ledger size and each command's duration on a large table."""

import json
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from .context import Context, Scenario, run_job
from .measure import Process, Sample, check_equal, print_table, run_timed
from .register import RegisterBenchmark
from .servers import start_demo_api

Metric = tuple[str, str]


def format_usage(sample: Sample) -> str:
    return f"{sample.seconds:.3f} s, {sample.peak_mb:.0f} MB"


def format_throughput(row_count: int, sample: Sample) -> str:
    return f"{row_count / sample.seconds:,.0f} rows/s, {format_usage(sample)}"


def interpolate_time(stored_count: float, progress: list[tuple[int, float]]) -> float:
    """Returns when the API had stored `stored_count` users, interpolated from the (stored, seconds) readings."""
    index = bisect_left(progress, (stored_count,))
    count_before, time_before = progress[index - 1]
    count_after, time_after = progress[index]
    return time_before + (time_after - time_before) * (stored_count - count_before) / (count_after - count_before)


def measure_full_run(benchmark: RegisterBenchmark) -> Iterator[Metric]:
    row_count = benchmark.row_count
    database = benchmark.prepare_databases()
    with start_demo_api() as api:
        job = benchmark.create_job(database, api)
        with Process(["rowferry", "run", job]) as run:
            progress = [(0, 0.0)]
            while progress[-1][0] < row_count and run.is_running():
                time.sleep(0.05)
                progress.append((api.fetch_api_stats().stored, run.get_elapsed_seconds()))
            sample = run.wait_for_exit()
        progress.append((api.fetch_api_stats().stored, sample.seconds))
        benchmark.check_result(database, api)

        first_tenth_seconds = interpolate_time(row_count / 10, progress) - interpolate_time(1, progress)
        last_tenth_seconds = interpolate_time(row_count, progress) - interpolate_time(row_count * 0.9, progress)
        first_rate = row_count / 10 / first_tenth_seconds
        last_rate = row_count / 10 / last_tenth_seconds
        yield "run, with the index build", format_throughput(row_count, sample)
        yield "first tenth", f"{first_rate:,.0f} rows/s"
        yield "last tenth", f"{last_rate:,.0f} rows/s, {last_rate / first_rate:.2f} of the first"
        yield "ledger", f"{benchmark.context.get_ledger_bytes() / row_count:.2f} bytes per record"

        yield from measure_commands(benchmark, database, job)
        yield "rerun", format_throughput(row_count, run_job(job, expected_done=row_count))
        check_equal("users in the API after a rerun", api.fetch_api_stats().stored, row_count)


def measure_commands(benchmark: RegisterBenchmark, database: str, job: Path) -> Iterator[Metric]:
    sample, output = run_timed(["rowferry", "status", job, "--json"])
    check_equal("done in status", json.loads(output)["done"], benchmark.row_count)
    yield "status", format_usage(sample)

    # The last key is the worst case for a scan.
    column = benchmark.key
    last_key_query = f"SELECT {column}, guid FROM {database}.user_guid ORDER BY {column} DESC LIMIT 1"
    key, guid = benchmark.context.source.execute_sql(last_key_query).split("\t")
    for option, value in (("--key", key), ("--guid", guid)):
        sample, output = run_timed(["rowferry", "query", job, option, value, "--json"])
        records = [(record["key"], record["guid"]) for record in json.loads(output)]
        check_equal(f"query {option}", records, [([key], guid)])
        yield f"query {option}", format_usage(sample)

    csv = job.with_name("mappings.csv")
    sample, _ = run_timed(["rowferry", "export", job, "mappings", "--output", csv])
    with csv.open("rb") as lines:
        check_equal("exported mappings", sum(1 for _ in lines) - 1, benchmark.row_count)
    csv.unlink()
    yield "export mappings", format_throughput(benchmark.row_count, sample)


def measure_killed_run(benchmark: RegisterBenchmark) -> Iterator[Metric]:
    """A separate run: an API that stores GUIDs pauses as its set grows, which would skew the other run's rates."""
    database = benchmark.prepare_databases()
    with start_demo_api(*benchmark.build_api_options()) as api:
        command = ["rowferry", "run", str(benchmark.create_job(database, api))]
        with Process(command) as run:
            run.wait_until(lambda: api.fetch_api_stats().stored >= benchmark.row_count * 0.75, poll_interval=0.01)
        # Lets the killed run's in-flight requests arrive, so that they are not attributed to the next run.
        time.sleep(0.5)
        previous_request_count = api.fetch_api_stats().requests
        with Process(command) as run:
            run.wait_until(lambda: api.fetch_api_stats().requests > previous_request_count, poll_interval=0.005)
            yield "first request after a kill at 75%", f"{run.get_elapsed_seconds():.3f} s"
            yield "the rest of that run", format_usage(run.wait_for_exit())
        check_equal("users stored twice", api.fetch_api_stats().doubles, 0)
        benchmark.check_result(database, api)
        sample, report = run_timed(["rowferry", "verify", command[2], "--json"])
        check_equal("checked", json.loads(report)["checked"], benchmark.row_count)
        yield "verify, with a lookup for each", format_throughput(benchmark.row_count, sample)


def measure_large_table(context: Context, key: str) -> None:
    benchmark = RegisterBenchmark(context, context.requested_row_count or 20_000_000, key=key)
    metrics = []
    for metric in chain(measure_full_run(benchmark), measure_killed_run(replace(benchmark, lookup=True))):
        print("  {}: {}".format(*metric), file=sys.stderr)
        metrics.append(metric)
    print_table([f"{benchmark.row_count:,} rows", "Measured once"], metrics)


def measure_phone_key(context: Context) -> None:
    """a phone number as primary key"""
    measure_large_table(context, "phone")


def measure_id_key(context: Context) -> None:
    """dense integer keys"""
    measure_large_table(context, "id")


SCENARIOS: dict[str, Scenario] = {"scale-phone": measure_phone_key, "scale-id": measure_id_key}
