"""Workers on Redis: their scaling, and the overhead of the coordinator, its ledger and Redis."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from .context import Context, Scenario
from .measure import Command, Process, Sample, check_equal, compare_programs, print_table, run_timed
from .register import RegisterBenchmark
from .servers import start_demo_api


@contextmanager
def start_redis(data_directory: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"redis://127.0.0.1:{port}"

    def is_ready() -> bool:
        return subprocess.run(["redis-cli", "-u", url, "PING"], capture_output=True).returncode == 0

    command: Command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", data_directory, "--save", ""]
    with Process(command) as server:
        server.wait_until(is_ready, poll_interval=0.05)
        yield url


def fetch_redis_info(redis_url: str) -> dict[str, str]:
    _, output = run_timed(["redis-cli", "-u", redis_url, "INFO"])
    return dict(line.split(":", 1) for line in output.splitlines() if ":" in line)


def run_with_workers(benchmark: RegisterBenchmark, redis_url: str, worker_count: int) -> Sample:
    """Measures the coordinator. The workers start before it."""
    database = benchmark.prepare_databases()
    run_timed(["redis-cli", "-u", redis_url, "FLUSHALL"])
    with start_demo_api(*benchmark.build_api_options()) as api, ExitStack() as exit_stack:
        job = benchmark.create_job(database, api)
        worker_command: Command = ["rowferry", "work", job, "--queue", redis_url]
        workers = [exit_stack.enter_context(Process(worker_command)) for _ in range(worker_count)]
        time.sleep(0.5)
        sample, output = run_timed(["rowferry", "run", job, "--json", "--queue", redis_url])
        check_equal("done count", json.loads(output)["done"], benchmark.row_count)
        for worker in workers:
            worker.wait_for_exit()
        benchmark.check_result(database, api)
    return sample


def measure_scaling(context: Context) -> None:
    """1 per request, 32 in flight for each worker, 20 ms latency, on a fiftieth of the rows"""
    row_count = context.row_count // 50
    benchmark = RegisterBenchmark(context, row_count, batch=1, concurrency=32, latency_ms=20, idempotent=True)
    with start_redis(context.work_directory) as redis_url:
        programs = {
            "4 workers": partial(run_with_workers, benchmark, redis_url, 4),
            "1 worker": partial(run_with_workers, benchmark, redis_url, 1),
        }
        compare_programs(row_count, context.round_count, {**programs, "no queue": benchmark.run_rowferry})


def measure_overhead(context: Context) -> None:
    """500 per request through two workers, with a phone number as primary key"""
    row_count = context.row_count
    benchmark = RegisterBenchmark(context, row_count, key="phone", idempotent=True)
    with start_redis(context.work_directory) as redis_url:
        sample = run_with_workers(benchmark, redis_url, worker_count=2)
        info = fetch_redis_info(redis_url)
    traffic_bytes = int(info["total_net_input_bytes"]) + int(info["total_net_output_bytes"])
    redis_cpu_seconds = float(info["used_cpu_sys"]) + float(info["used_cpu_user"])
    print_table(
        [f"{row_count:,} rows", "Measured once"],
        [
            ["run", f"{row_count / sample.seconds:,.0f} rows/s"],
            ["coordinator", f"{sample.cpu_seconds / row_count * 1e6:.2f} µs per record, {sample.peak_mb:.0f} MB"],
            ["ledger", f"{context.get_ledger_bytes() / row_count:.2f} bytes per record"],
            ["Redis, CPU", f"{redis_cpu_seconds / row_count * 1e6:.2f} µs per record"],
            ["Redis, traffic", f"{traffic_bytes / row_count:.1f} bytes per record"],
            ["Redis, peak memory", f"{int(info['used_memory_peak']) / 1e6:.1f} MB"],
        ],
    )


SCENARIOS: dict[str, Scenario] = {"queue-scaling": measure_scaling, "queue-costs": measure_overhead}
