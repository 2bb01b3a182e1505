"""Copies the users table, with its three secondary indexes, from one server to another."""

import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .context import Context, Scenario, run_job
from .measure import BenchmarkError, Process, Sample, check_equal, compare_programs, run_timed
from .servers import Server, get_mysql84_program, start_mysql84

JOB_TEMPLATE = """
[source]
url = "%(source)s"

[target]
kind = "mysql"
url = "%(target)s"

[[table]]
name = "%(name)s"
%(table_settings)s
"""
CREATE_TABLE = """CREATE TABLE copied.users (
  id BIGINT UNSIGNED PRIMARY KEY, phone VARCHAR(20) NOT NULL, email VARCHAR(120) NOT NULL, name VARCHAR(%d) NOT NULL,
  country CHAR(2) NOT NULL, balance DECIMAL(12,2) NOT NULL, created_at DATETIME NOT NULL, prefs TEXT
) CHARACTER SET utf8mb4"""
ADD_INDEXES = (
    "ALTER TABLE copied.users ADD UNIQUE uk_phone (phone), ADD KEY k_email (email), ADD KEY k_created (created_at)"
)
SELECT_CHECKSUM = (
    "SELECT COUNT(*), SUM(CRC32(CONCAT_WS('|', id, phone, email, name, country, balance, created_at, prefs))) FROM "
)
SELECT_INDEXES = """SELECT index_name, non_unique, column_name FROM information_schema.statistics
WHERE table_schema = '%s' AND table_name = '%s'"""
SHARD_COUNT = 16
TRANSFORM_SETTINGS = """set.prefs = "{{ row.prefs | php }}"
set.created_at = "{{ row.created_at | tz('Europe/Paris', 'UTC') }}"
"""
# The equivalent in SQL. Daylight saving time applies between the last Sundays of March and October.
DST_TRANSITION = (
    "CONCAT(YEAR(created_at), '-{0}-31 03:00') - INTERVAL DAYOFWEEK(CONCAT(YEAR(created_at), '-{0}-31')) - 1 DAY"
)
IS_DST = f"created_at >= {DST_TRANSITION.format('03')} AND created_at < {DST_TRANSITION.format('10')}"
TRANSFORMED_ROWS = f"""(SELECT id, phone, email, name, country, balance,
  created_at - INTERVAL IF({IS_DST}, 2, 1) HOUR AS created_at,
  CONCAT('{{"lang":"fr","score":', id MOD 1000, '}}') AS prefs FROM %s.users) transformed"""


@dataclass(frozen=True)
class CopyBenchmark:
    """Programs that write the database `copied`. Every run starts with an empty target and is checked afterwards."""

    context: Context
    target: Server

    def reset_target(self) -> None:
        self.target.execute_sql("DROP DATABASE IF EXISTS copied; CREATE DATABASE copied")

    def prepare_databases(self) -> str:
        """Resets the target, and returns the source database."""
        self.reset_target()
        return self.context.prepare_users(self.context.row_count)

    def check_result(
        self,
        database: str,
        table: str = "users",
        where: str = "TRUE",
        expected: str = "%s.users",
        source_table: str = "users",
    ) -> None:
        source = self.context.source
        actual_checksum = self.target.execute_sql(f"{SELECT_CHECKSUM} copied.{table}")
        expected_checksum = source.execute_sql(f"{SELECT_CHECKSUM} {expected % database} WHERE {where}")
        check_equal(f"rows of {table}", actual_checksum, expected_checksum)
        actual_indexes = self.target.execute_sql(SELECT_INDEXES % ("copied", table)).splitlines()
        expected_indexes = source.execute_sql(SELECT_INDEXES % (database, source_table)).splitlines()
        check_equal(f"indexes of {table}", sorted(actual_indexes), sorted(expected_indexes))

    def create_job(self, database: str, name: str = "users", table_settings: str = "") -> Path:
        urls = {"source": self.context.source.build_url(database), "target": self.target.build_url("copied")}
        return self.context.create_job(JOB_TEMPLATE % {**urls, "name": name, "table_settings": table_settings})

    def run_copy_job(self, database: str, failed_count: int = 0, table_settings: str = "") -> Sample:
        job = self.create_job(database, table_settings=table_settings)
        return run_job(job, expected_done=self.context.row_count - failed_count, expected_failed=failed_count)

    def run_rowferry(self) -> Sample:
        database = self.prepare_databases()
        sample = self.run_copy_job(database)
        self.check_result(database)
        return sample

    def run_sharded(self) -> Sample:
        database = self.prepare_databases()
        sample = self.run_copy_job(database, table_settings=f'to = "users_{{{{ row.id | modulo({SHARD_COUNT}) }}}}"')
        for shard in range(SHARD_COUNT):
            self.check_result(database, f"users_{shard}", f"id % {SHARD_COUNT} = {shard}")
        return sample

    def run_transformed(self) -> Sample:
        database = self.prepare_databases()
        sample = self.run_copy_job(database, table_settings=TRANSFORM_SETTINGS)
        self.check_result(database, expected=TRANSFORMED_ROWS)
        return sample

    def run_with_invalid_rows(self) -> Sample:
        users_database = self.prepare_databases()
        database = self.context.prepare_database(
            f"long_names_{self.context.row_count}",
            f"CREATE TABLE users LIKE {users_database}.users; INSERT INTO users SELECT * FROM {users_database}.users;"
            "UPDATE users SET name = REPEAT(name, 3) WHERE id % 100 = 0",
        )
        # Builds the indexes after the load, as the plain copy does, so that the invalid rows are the only difference.
        sample = self.target.time_sql(CREATE_TABLE % 20)
        sample += self.run_copy_job(database, failed_count=self.context.row_count // 100)
        sample += self.target.time_sql(ADD_INDEXES)
        self.check_result(database, where="id % 100 != 0")
        return sample

    def dump_and_load(self, database: str, *table_options: str) -> Sample:
        """Retries once if myloader exits because its threads deadlock. Only the last attempt is measured."""
        try:
            return self.dump_and_load_once(database, *table_options)
        except BenchmarkError as error:
            if "Deadlock found" not in str(error):
                raise
        print("  myloader deadlocked; retrying", file=sys.stderr)
        self.reset_target()
        return self.dump_and_load_once(database, *table_options)

    def dump_and_load_once(self, database: str, *table_options: str) -> Sample:
        dump = self.context.work_directory / "dump"
        shutil.rmtree(dump, ignore_errors=True)
        dump_options = ["-B", database, *table_options, "-r", "100000", "-t", "2"]
        dump_sample, _ = run_timed(["mydumper", *self.context.source.connection_options, *dump_options, "-o", dump])
        load_sample, _ = run_timed(["myloader", *self.target.connection_options, "-B", "copied", "-t", "2", "-d", dump])
        return dump_sample + load_sample

    def run_mydumper(self) -> Sample:
        database = self.prepare_databases()
        sample = self.dump_and_load(database, "-T", "users")
        self.check_result(database)
        return sample

    def run_load_data(self) -> Sample:
        """Measures the target's maximum throughput: pre-generated files on two connections, then one ALTER."""
        database = self.prepare_databases()
        middle_id = self.context.row_count // 2
        load_statements = []
        for name, where in (("low", f"id <= {middle_id}"), ("high", f"id > {middle_id}")):
            file = self.context.work_directory / f"{name}.tsv"
            if not file.exists():
                select = f"SELECT * FROM {database}.users WHERE {where} ORDER BY id"
                self.context.source.execute_sql(f"{select} INTO OUTFILE '{file}'")
            load_statements.append(f"LOAD DATA LOCAL INFILE '{file}' INTO TABLE copied.users CHARACTER SET utf8mb4")
        load_low_ids, load_high_ids = load_statements
        sample = self.target.time_sql(CREATE_TABLE % 80)
        with Process([*self.target.client_command, "-e", load_low_ids]) as concurrent_load:
            self.target.execute_sql(load_high_ids)
            sample += concurrent_load.wait_for_exit()
        sample += self.target.time_sql(ADD_INDEXES)
        self.check_result(database)
        return sample

    def run_mysqldump(self) -> Sample:
        database = self.prepare_databases()
        # MariaDB has neither MySQL's histograms nor its GTIDs.
        options = [
            "--no-defaults",
            *self.context.source.connection_options,
            "--column-statistics=0",
            "--set-gtid-purged=OFF",
        ]
        dump = shlex.join([get_mysql84_program("mysqldump"), *options, database, "users"])
        pipeline = f"{dump} | {shlex.join(self.target.client_command)} copied"
        sample, _ = run_timed(["bash", "-o", "pipefail", "-c", pipeline])
        self.check_result(database)
        return sample


def measure_plain_copy(context: Context) -> None:
    """between two MariaDB servers"""
    copy = CopyBenchmark(context, context.target)
    programs = {"rowferry": copy.run_rowferry}
    if context.include_baselines:
        programs |= {"mydumper + myloader": copy.run_mydumper, "server limit (LOAD DATA)": copy.run_load_data}
    compare_programs(context.row_count, context.round_count, programs)


def measure_sharded_copy(context: Context) -> None:
    """into 16 tables by id, and into one"""
    copy = CopyBenchmark(context, context.target)
    programs = {"16 shards": copy.run_sharded, "plain": copy.run_rowferry}
    compare_programs(context.row_count, context.round_count, programs)


def measure_transformed_copy(context: Context) -> None:
    """with one `php` and one `tz` column, and without transforms"""
    copy = CopyBenchmark(context, context.target)
    programs = {"php and tz": copy.run_transformed, "plain": copy.run_rowferry}
    compare_programs(context.row_count, context.round_count, programs)


def measure_invalid_rows(context: Context) -> None:
    """into an existing table too narrow for 1% of the rows, and into a new one"""
    copy = CopyBenchmark(context, context.target)
    programs = {"1% invalid rows": copy.run_with_invalid_rows, "plain": copy.run_rowferry}
    compare_programs(context.row_count, context.round_count, programs)


def measure_mysql84_target(context: Context) -> None:
    """into MySQL 8.4 with its default settings"""
    with start_mysql84(context.work_directory / "mysql84") as target:
        copy = CopyBenchmark(context, target)
        programs = {"rowferry": copy.run_rowferry}
        if context.include_baselines:
            programs["mysqldump to mysql"] = copy.run_mysqldump
        compare_programs(context.row_count, context.round_count, programs)


SCENARIOS: dict[str, Scenario] = {
    "copy-plain": measure_plain_copy,
    "copy-shards": measure_sharded_copy,
    "copy-shaped": measure_transformed_copy,
    "copy-bad-rows": measure_invalid_rows,
    "copy-mysql84": measure_mysql84_target,
}
