"""Compares the users table between two servers, with rowferry and with pt-table-sync."""

import json

from .context import Context, Scenario
from .copy import CopyBenchmark
from .measure import Sample, check_equal, compare_programs, run_timed


def compare_verifiers(context: Context, mismatch_count: int) -> None:
    copy = CopyBenchmark(context, context.target)
    database = copy.prepare_databases()
    copy.run_copy_job(database)
    if mismatch_count:
        id_interval = context.row_count // mismatch_count
        context.target.execute_sql(f"UPDATE copied.users SET name = 'x' WHERE id % {id_interval} = 1")

    def run_rowferry() -> Sample:
        # `--wait=0` because pt-table-sync does not recheck mismatches either.
        command = ["rowferry", "verify", str(context.work_directory / "job.toml"), "--json", "--wait=0"]
        sample, output = run_timed(command, expected_status=4 if mismatch_count else 0)
        report = json.loads(output)
        counts = [report["checked"], report["different"]]
        check_equal("checked and different counts", counts, [context.row_count, mismatch_count])
        return sample

    def run_pt_table_sync() -> Sample:
        databases = [(context.source, database), (context.target, "copied")]
        dsns = [f"h=127.0.0.1,P={server.port},u=bench,p=bench,D={name},t=users" for server, name in databases]
        command = ["pt-table-sync", "--print", "--no-version-check", *dsns]
        sample, output = run_timed(command, expected_status=2 if mismatch_count else 0)
        check_equal("statement count of pt-table-sync", len(output.splitlines()), mismatch_count)
        return sample

    programs = {"rowferry": run_rowferry}
    if context.include_baselines:
        programs["pt-table-sync"] = run_pt_table_sync
    compare_programs(context.row_count, context.round_count, programs)


def measure_equal_tables(context: Context) -> None:
    """two equal tables"""
    compare_verifiers(context, mismatch_count=0)


def measure_different_tables(context: Context) -> None:
    """ten rows differ"""
    compare_verifiers(context, mismatch_count=10)


SCENARIOS: dict[str, Scenario] = {"verify-equal": measure_equal_tables, "verify-damaged": measure_different_tables}
