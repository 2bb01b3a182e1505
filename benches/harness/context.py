"""State shared by the scenarios: the options, and the servers and source data, which are created on first use."""

import json
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .measure import Sample, check_equal, run_timed
from .servers import Server, start_mariadb

BASELINES_DIRECTORY = Path(__file__).parent.parent / "baselines"


@dataclass
class Context:
    exit_stack: ExitStack
    work_directory: Path
    data_directory: Path
    requested_row_count: int | None
    round_count: int
    include_baselines: bool

    @property
    def row_count(self) -> int:
        return self.requested_row_count or 2_000_000

    @cached_property
    def source(self) -> Server:
        return self.exit_stack.enter_context(start_mariadb(self.data_directory / "source"))

    @cached_property
    def target(self) -> Server:
        return self.exit_stack.enter_context(start_mariadb(self.work_directory / "target"))

    def prepare_users(self, row_count: int) -> str:
        """Returns a source database whose `users` table has `row_count` rows."""
        users_sql = (BASELINES_DIRECTORY / "users.sql").read_text()
        return self.prepare_database(f"users_{row_count}", f"SET @rows = {row_count};\n{users_sql}")

    def prepare_users_by_phone(self, row_count: int) -> str:
        """Like `prepare_users`, but `phone` is the primary key and the only index."""
        select = f"SELECT * FROM {self.prepare_users(row_count)}.users ORDER BY phone"
        create_table = f"CREATE TABLE users (PRIMARY KEY (phone)) CHARSET utf8mb4 {select}"
        return self.prepare_database(f"phones_{row_count}", create_table)

    def prepare_database(self, name: str, statements: str) -> str:
        """Generates the source database `name` unless it is already complete, and loads it into the buffer pool."""
        completion_marker = self.data_directory / "source" / f"{name}.whole"
        if not completion_marker.exists():
            print(f"  generating {name}", file=sys.stderr)
            script = self.work_directory / "generate.sql"
            script.write_text(f"DROP DATABASE IF EXISTS {name}; CREATE DATABASE {name}; USE {name};\n{statements}")
            self.source.execute_sql(f"source {script}")
            completion_marker.touch()
        tables = [f"{name}.{table}" for table in self.source.execute_sql(f"SHOW TABLES FROM {name}").split()]
        self.source.execute_sql("".join(f"SELECT COUNT(*) FROM {table} FORCE INDEX (PRIMARY);" for table in tables))
        return name

    def get_ledger_bytes(self) -> int:
        return sum(file.stat().st_size for file in (self.work_directory / "state").rglob("*") if file.is_file())

    def create_job(self, job_text: str) -> Path:
        """Writes a job file, and deletes the previous job's ledger."""
        shutil.rmtree(self.work_directory / "state", ignore_errors=True)
        job = self.work_directory / "job.toml"
        job.write_text(job_text)
        return job


Scenario = Callable[[Context], None]


def run_job(job: Path, expected_done: int, expected_failed: int = 0, env: Mapping[str, str] | None = None) -> Sample:
    expected_status = 3 if expected_failed else 0
    sample, output = run_timed(["rowferry", "run", job, "--json"], expected_status, env)
    totals = json.loads(output)
    check_equal(
        "read, done and failed counts",
        [totals["read"], totals["done"], totals["failed"]],
        [expected_done + expected_failed, expected_done, expected_failed],
    )
    return sample
