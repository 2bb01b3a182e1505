"""Copies a whole database: 20 tables of mixed sizes compared with the baselines, and 73,000,000 rows with one kill."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from .context import BASELINES_DIRECTORY, Context, Scenario, run_job
from .copy import ADD_INDEXES, CREATE_TABLE, CopyBenchmark
from .measure import Process, Sample, check_equal, compare_programs, print_table, run_timed
from .scale import format_throughput, format_usage

TRANSFORMED_TABLE = """
[[table]]
name = "t0"
to = "customers"
rename = { phone = "mobile", name = "full_name" }
set = { prefs = "{{ row.prefs | php }}" }
types = { prefs = "JSON" }
"""


def compute_table_sizes(row_count: int, table_count: int) -> dict[str, int]:
    """Returns row counts by table name. Each table is a third smaller than the previous one."""
    weights = [(2 / 3) ** index for index in range(table_count)]
    return {f"t{index}": max(1, round(row_count * weight / sum(weights))) for index, weight in enumerate(weights)}


def prepare_tables(context: Context, table_sizes: dict[str, int]) -> str:
    users_sql = (BASELINES_DIRECTORY / "users.sql").read_text()
    statements = "".join(
        f"SET @rows = {row_count};\n{users_sql}RENAME TABLE users TO {name};" for name, row_count in table_sizes.items()
    )
    return context.prepare_database(f"tables_{len(table_sizes)}_{sum(table_sizes.values())}", statements)


def measure_mixed_tables(context: Context) -> None:
    """20 tables of mixed sizes, between two MariaDB servers"""
    copy = CopyBenchmark(context, context.target)
    table_sizes = compute_table_sizes(context.row_count, table_count=20)
    database = prepare_tables(context, table_sizes)
    row_count = sum(table_sizes.values())

    def check_and_reset_target() -> None:
        for name in table_sizes:
            copy.check_result(database, name, expected=f"%s.{name}", source_table=name)
        copy.reset_target()

    def run_rowferry() -> Sample:
        sample = run_job(copy.create_job(database, name="*"), expected_done=row_count)
        check_and_reset_target()
        return sample

    def run_mydumper() -> Sample:
        sample = copy.dump_and_load(database)
        check_and_reset_target()
        return sample

    def load_table(name: str) -> None:
        file = context.work_directory / f"{name}.tsv"
        load_data = f"LOAD DATA LOCAL INFILE '{file}' INTO TABLE copied.users CHARACTER SET utf8mb4"
        statements = f"{CREATE_TABLE % 80}; {load_data}; {ADD_INDEXES}"
        context.target.execute_sql(statements.replace("copied.users", f"copied.{name}"))

    def run_load_data() -> Sample:
        start_time = monotonic()
        with ThreadPoolExecutor(2) as executor:
            list(executor.map(load_table, table_sizes))
        sample = Sample(monotonic() - start_time)
        check_and_reset_target()
        return sample

    copy.reset_target()
    for name in table_sizes:
        file = context.work_directory / f"{name}.tsv"
        context.source.execute_sql(f"SELECT * FROM {database}.{name} ORDER BY id INTO OUTFILE '{file}'")
    programs = {"rowferry": run_rowferry}
    if context.include_baselines:
        programs |= {"mydumper + myloader": run_mydumper, "server limit (LOAD DATA)": run_load_data}
    compare_programs(row_count, context.round_count, programs)


def measure_large_database(context: Context) -> None:
    """six tables, one with a PHP column and renames; killed once, and verified"""
    copy = CopyBenchmark(context, context.target)
    table_sizes = compute_table_sizes(context.requested_row_count or 73_000_000, table_count=6)
    row_count = sum(table_sizes.values())
    copy.reset_target()
    job = copy.create_job(prepare_tables(context, table_sizes), name="*", table_settings=TRANSFORMED_TABLE)
    free_bytes = shutil.disk_usage(context.work_directory).free
    check_equal("free disk space exceeds 400 bytes per row", free_bytes > 400 * row_count, True)

    def fetch_done_count() -> int:
        _, output = run_timed(["rowferry", "status", job, "--json"])
        return int(json.loads(output)["done"])

    with Process(["rowferry", "run", job]) as run:
        run.wait_until(lambda: run.get_elapsed_seconds() > 1 and fetch_done_count() > row_count / 3, poll_interval=1)
        run.child.kill()
        killed_sample = run.wait_for_exit(expected_status=-9)
    total_sample = killed_sample + run_job(job, expected_done=row_count)
    verify_sample, report = run_timed(["rowferry", "verify", job, "--json"])
    check_equal("checked count", json.loads(report)["checked"], row_count)
    metrics = [
        ("until the kill", format_usage(killed_sample)),
        ("both runs, with the indexes", format_throughput(row_count, total_sample)),
        ("verify", format_throughput(row_count, verify_sample)),
        ("ledger", f"{context.get_ledger_bytes() / row_count:.2f} bytes per record"),
    ]
    print_table([f"{row_count:,} rows", "Measured once"], metrics)
    copy.reset_target()


SCENARIOS: dict[str, Scenario] = {"copy-tables": measure_mixed_tables, "scale-database": measure_large_database}
