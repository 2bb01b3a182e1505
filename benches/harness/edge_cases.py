"""Measures the commands on unusual inputs, with many failures, with network latency and with a slow disk."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from .context import Context, Scenario, run_job
from .copy import CopyBenchmark
from .latency_proxy import start_latency_proxy
from .measure import Sample, check_equal, compare_programs, print_table, run_timed
from .register import RegisterBenchmark
from .servers import start_demo_api

SLOW_FSYNC = ["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=fsync,fdatasync"]
SLOW_FSYNC += ["-e", "inject=fsync,fdatasync:delay_enter=5ms"]


def build_table_sql(columns: str, values: str, row_count: int, name: str = "t") -> str:
    return f"CREATE TABLE {name} ({columns}); INSERT INTO {name} SELECT {values} FROM seq_1_to_{max(row_count, 1)};"


def build_inputs(row_count: int) -> dict[str, tuple[str, str]]:
    """Returns, by input name, the statements that generate the input and the job's `where` condition."""
    plain_table = partial(build_table_sql, "id INT PRIMARY KEY, s VARCHAR(40), KEY (s)", "seq, MD5(seq)")
    tiny_tables = "".join(plain_table(10, f"t{index}") for index in range(row_count // 2000))
    wide_table = build_table_sql(
        "id INT PRIMARY KEY" + "".join(f", c{index} {'INT' if index % 2 else 'VARCHAR(20)'}" for index in range(299)),
        "seq" + "".join(f", seq * {index}" for index in range(299)),
        row_count // 20,
    )
    blob_table = build_table_sql(
        "id INT PRIMARY KEY, b LONGBLOB", "seq, REPEAT(UNHEX(MD5(seq)), 65536)", row_count // 2000
    )
    uuid = "INSERT(INSERT(INSERT(INSERT(MD5(seq), 9, 0, '-'), 14, 0, '-'), 19, 0, '-'), 24, 0, '-')"
    uuid_table = build_table_sql("id CHAR(36) PRIMARY KEY, n INT", f"{uuid} AS id, seq", row_count // 2)
    composite_key_table = build_table_sql(
        "a INT, b VARCHAR(20), c DATETIME, s VARCHAR(40), PRIMARY KEY (a, b, c)",
        "seq DIV 5000, seq DIV 7, '2020-01-01' + INTERVAL seq SECOND, MD5(seq)",
        row_count // 2,
    )
    return {
        "100 rows": (plain_table(100), "TRUE"),
        "tiny tables": (tiny_tables, "TRUE"),
        "300 columns": (wide_table, "TRUE"),
        "1 MB blobs": (blob_table, "TRUE"),
        "UUID key": (uuid_table, "TRUE"),
        "composite key": (composite_key_table, "TRUE"),
        "1 row in 1,000": (plain_table(row_count), "id % 1000 = 0"),
    }


def measure_commands(context: Context) -> None:
    """a copy of each unusual input, and each command on it, in seconds"""
    copy = CopyBenchmark(context, context.target)
    output_option = ["--output", str(context.work_directory / "output")]
    steps = {
        "plan": ["plan"],
        "run": ["run"],
        "rerun": ["run"],
        "status": ["status"],
        "query": ["query", "--state", "failed"],
        "retry": ["retry"],
        "verify": ["verify"],
        "export": ["export", "mappings", *output_option],
        "report": ["report", *output_option],
    }
    table = []
    for index, (name, (statements, where)) in enumerate(build_inputs(context.row_count).items()):
        copy.reset_target()
        database = context.prepare_database(f"wide_{index}_{context.row_count}", statements)
        job = copy.create_job(database, name="*", table_settings=f'where = "{where}"')
        samples = [run_timed(["rowferry", command, job, *options])[0] for command, *options in steps.values()]
        _, output = run_timed(["rowferry", "status", job, "--json"])
        status = json.loads(output)
        durations = [f"{sample.seconds:.2f}" for sample in samples]
        peak_mb = max(sample.peak_mb for sample in samples)
        table.append([name, f"{len(status['tables']):,}", f"{status['done']:,}", *durations, f"{peak_mb:.0f}"])
    print_table(["Input", "Tables", "Rows", *steps, "Peak MB"], table)


def measure_failures(context: Context) -> None:
    """500 per request, of which a tenth or a half is rejected; and `retry` of those"""
    row_count = context.row_count
    users_database = context.prepare_users(row_count)
    create_table = f"CREATE TABLE users (PRIMARY KEY (id)) SELECT * FROM {users_database}.users"
    failures_csv = context.work_directory / "failures.csv"
    table = []
    for failure_interval in (10, 2):
        failed_count = row_count // failure_interval
        database = context.prepare_database(f"invalid_emails_{row_count}", create_table)
        email_template = f"IF(id %% {failure_interval} = 0, %s, CONCAT(id, '@example.com'))"
        update_template = f"UPDATE {database}.users SET email = {email_template}"
        context.source.execute_sql(f"DROP TABLE IF EXISTS {database}.user_guid;" + update_template % "'none'")
        with start_demo_api("--reject-bad") as api:
            benchmark = RegisterBenchmark(context, row_count)
            job = benchmark.create_job(database, api)
            job.write_text("max_failure_share = '100%'\n" + job.read_text())
            run_sample = run_job(job, expected_done=row_count - failed_count, expected_failed=failed_count)
            export_sample, _ = run_timed(["rowferry", "export", job, "failures", "--output", failures_csv])
            context.source.execute_sql(update_template % "'fixed@example.com'")
            retry_options = ["--from", str(failures_csv)] if failure_interval == 10 else []
            retry_sample, _ = run_timed(["rowferry", "retry", job, *retry_options])
            benchmark.check_result(database, api)
        samples = [run_sample, export_sample, retry_sample]
        table.append([f"{failed_count:,}", *(f"{sample.seconds:.2f} s, {sample.peak_mb:.0f} MB" for sample in samples)])
    print_table([f"Rejected of {row_count:,}", "run", "export failures", "retry"], table)


def measure_database_latency(context: Context) -> None:
    """500 per request, with and without a 5 ms round trip to the database"""
    benchmark = RegisterBenchmark(context, context.row_count)

    def run_through_proxy(round_trip_seconds: float) -> Sample:
        source_port = context.source.port
        with start_latency_proxy(source_port, round_trip_seconds / 2) as proxy_port:
            return run_modified_job(benchmark, lambda text: text.replace(f":{source_port}/", f":{proxy_port}/"))

    programs = {"5 ms": partial(run_through_proxy, 0.005), "0 ms": partial(run_through_proxy, 0)}
    compare_programs(context.row_count, context.round_count, programs)


def run_modified_job(
    benchmark: RegisterBenchmark, edit_job: Callable[[str], str] = str, command_prefix: list[str] | None = None
) -> Sample:
    database = benchmark.prepare_databases()
    with start_demo_api(*benchmark.build_api_options()) as api:
        job: Path = benchmark.create_job(database, api)
        job.write_text(edit_job(job.read_text()))
        sample, output = run_timed([*(command_prefix or []), "rowferry", "run", job, "--json"])
        check_equal("done count", json.loads(output)["done"], benchmark.row_count)
        benchmark.check_result(database, api)
    return sample


def measure_slow_fsync(context: Context) -> None:
    """500 per request, with and without an fsync of 5 ms"""
    plain = RegisterBenchmark(context, context.row_count)
    run_with_slow_fsync = partial(run_modified_job, command_prefix=SLOW_FSYNC)
    programs = {
        "slow, idempotent": partial(run_with_slow_fsync, replace(plain, idempotent=True)),
        "slow": partial(run_with_slow_fsync, plain),
    }
    compare_programs(context.row_count, context.round_count, {**programs, "plain": plain.run_rowferry})


SCENARIOS: dict[str, Scenario] = {
    "wide-inputs": measure_commands,
    "wide-failures": measure_failures,
    "wide-delay": measure_database_latency,
    "wide-fsync": measure_slow_fsync,
}
