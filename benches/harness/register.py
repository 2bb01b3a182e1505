"""Registers users through the demo API, compared with a threaded Java program, a tuned asyncio script and dlt."""

import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .context import BASELINES_DIRECTORY, Context, Scenario, run_job
from .measure import Command, Sample, check_equal, compare_programs, run_timed
from .servers import MockServer, start_demo_api

JOB_TEMPLATE = """
guid_namespace = "%(namespace)s"

[source]
url = "%(source)s"

[target]
kind = "http"
url = "%(api)s/users/import"
body = { users = "{{ items }}" }
batch = %(batch)d
idempotent = %(idempotent)s
%(concurrency)s

[target.reply]
results = "{{ reply.results }}"
guid = "{{ result.guid }}"
status = "{{ result.status }}"
%(remote_id)s

%(lookup)s

[[table]]
name = "users"
association = "user_guid"

[table.fields]
guid = "{{ guid }}"
phone = "{{ row.phone }}"
email = "{{ row.email }}"
name = "{{ row.name }}"
country = "{{ row.country }}"
balance = "{{ row.balance }}"
created_at = "{{ row.created_at }}"
"""
LOOKUP_TEMPLATE = """
[target.lookup]
url = "%s/users?externalId={{ guid }}"
found = "{{ reply.total > 0 }}"
wait = "1s"
"""
CREATE_ASSOCIATION_TABLE = (
    "CREATE TABLE %s.user_guid (id BIGINT UNSIGNED PRIMARY KEY, guid CHAR(36) CHARACTER SET ascii NOT NULL)"
)
ADD_GUID_INDEX = "ALTER TABLE %s.user_guid ADD UNIQUE KEY (guid)"


@dataclass(frozen=True)
class RegisterBenchmark:
    """A registration workload. Every run starts with an empty target and is checked afterwards."""

    context: Context
    row_count: int
    batch: int = 500
    concurrency: int | None = 4
    latency_ms: int = 0
    key: str = "id"
    remote_ids: bool = False
    lookup: bool = False
    idempotent: bool = False

    def prepare_databases(self) -> str:
        """Returns the source database, with no association table."""
        if self.key == "id":
            database = self.context.prepare_users(self.row_count)
        else:
            database = self.context.prepare_users_by_phone(self.row_count)
        self.context.source.execute_sql(f"DROP TABLE IF EXISTS {database}.user_guid")
        return database

    def build_api_options(self) -> list[str]:
        options = [f"--latency-ms={self.latency_ms}"]
        if self.remote_ids:
            options.append("--assign-ids")
        if self.lookup:
            options.append("--remember")
        return options

    def create_job(self, database: str, api: MockServer) -> Path:
        settings = {
            "namespace": uuid.uuid4(),
            "source": self.context.source.build_url(database),
            "api": api.url,
            "batch": self.batch,
            "idempotent": str(self.idempotent).lower(),
            "concurrency": f"concurrency = {self.concurrency}" if self.concurrency else "",
            "remote_id": 'remote_id = "{{ result.id }}"' if self.remote_ids else "",
            "lookup": LOOKUP_TEMPLATE % api.url if self.lookup else "",
        }
        return self.context.create_job(JOB_TEMPLATE % settings)

    def run_rowferry(self, env: Mapping[str, str] | None = None) -> Sample:
        database = self.prepare_databases()
        with start_demo_api(*self.build_api_options()) as api:
            sample = run_job(self.create_job(database, api), expected_done=self.row_count, env=env)
            self.check_result(database, api)
        return sample

    def run_without_index(self) -> Sample:
        """rowferry never alters an existing association table, so no index build is measured."""
        database = self.prepare_databases()
        self.context.source.execute_sql(CREATE_ASSOCIATION_TABLE % database)
        with start_demo_api(*self.build_api_options()) as api:
            sample = run_job(self.create_job(database, api), expected_done=self.row_count)
            self.context.source.execute_sql(ADD_GUID_INDEX % database)
            self.check_result(database, api)
        return sample

    def run_baseline(self, program: Command) -> Sample:
        database = self.prepare_databases()
        source = self.context.source
        with start_demo_api(*self.build_api_options()) as api:
            sample = source.time_sql(CREATE_ASSOCIATION_TABLE % database)
            arguments = (source.port, database, f"{api.url}/users/import", self.batch, str(self.concurrency))
            sample += run_timed([*program, *arguments])[0]
            sample += source.time_sql(ADD_GUID_INDEX % database)
            self.check_result(database, api)
        return sample

    def check_result(self, database: str, api: MockServer) -> None:
        """Checks that every user has an association row with a unique GUID, and compares the API's checksum."""
        stats = api.fetch_api_stats()
        source = self.context.source
        check_equal("users in the API", stats.stored, self.row_count)
        unique_index = source.execute_sql(
            f"SHOW INDEX FROM {database}.user_guid WHERE Column_name = 'guid' AND NOT Non_unique"
        )
        check_equal("a unique index on guid", bool(unique_index), True)
        count_and_checksum = source.execute_sql(
            f"SELECT COUNT(*), SUM(CAST(CONV(RIGHT(guid, 12), 16, 10) AS UNSIGNED)) "
            f"FROM {database}.user_guid JOIN {database}.users USING ({self.key}) "
            f"WHERE {'remote_id = REVERSE(guid)' if self.remote_ids else 'TRUE'}"
        )
        check_equal("association rows and their checksum", count_and_checksum, f"{self.row_count}\t{stats.checksum}")

    def compare_with_baselines(self, *scripts: str) -> None:
        programs = {"rowferry": partial(self.run_rowferry)}
        if self.context.include_baselines:
            run_timed(["javac", "-d", self.context.work_directory, BASELINES_DIRECTORY / "Register.java"])
            java = ["java", "-cp", f"/usr/share/java/mariadb-java-client.jar:{self.context.work_directory}", "Register"]
            programs["Register.java"] = partial(self.run_baseline, java)
            for script in scripts:
                programs[script] = partial(self.run_baseline, [sys.executable, BASELINES_DIRECTORY / script])
        compare_programs(self.row_count, self.context.round_count, programs, self.max_rate)

    @property
    def max_rate(self) -> float:
        """The rows per second that the API's latency allows, or 0 if there is no such bound."""
        if not (self.concurrency and self.latency_ms):
            return 0
        return self.batch * self.concurrency * 1000 / self.latency_ms


def measure_batches(context: Context) -> None:
    """500 per request, 4 in flight"""
    RegisterBenchmark(context, context.row_count).compare_with_baselines("register_asyncio.py")


def measure_with_dlt(context: Context) -> None:
    """the same, with dlt as a baseline too"""
    RegisterBenchmark(context, context.row_count).compare_with_baselines("register_dlt.py")


def measure_single_records(context: Context) -> None:
    """1 per request, 16 in flight, on a quarter of the rows"""
    RegisterBenchmark(context, context.row_count // 4, batch=1, concurrency=16).compare_with_baselines()


def measure_idempotent_single_records(context: Context) -> None:
    """the same, idempotent, so that more records can be marked in the ledger ahead of sending"""
    benchmark = RegisterBenchmark(context, context.row_count // 4, batch=1, concurrency=16, idempotent=True)
    benchmark.compare_with_baselines()


def measure_slow_batches(context: Context) -> None:
    """100 per request, 64 in flight, 20 ms latency"""
    RegisterBenchmark(context, context.row_count, batch=100, concurrency=64, latency_ms=20).compare_with_baselines()


def measure_slow_batches_unindexed(context: Context) -> None:
    """the same, up to the last association row"""
    benchmark = RegisterBenchmark(context, context.row_count, batch=100, concurrency=64, latency_ms=20)
    programs = {"rowferry, without the index": benchmark.run_without_index}
    compare_programs(context.row_count, context.round_count, programs, benchmark.max_rate)


def measure_slow_single_records(context: Context) -> None:
    """1 per request, 256 in flight, 20 ms latency, on a tenth of the rows"""
    benchmark = RegisterBenchmark(context, context.row_count // 10, batch=1, concurrency=256, latency_ms=20)
    benchmark.compare_with_baselines()


def measure_remote_ids(context: Context) -> None:
    """500 per request, with and without ids that the API assigns"""
    plain = RegisterBenchmark(context, context.row_count)
    programs = {"remote ids": replace(plain, remote_ids=True).run_rowferry, "plain": plain.run_rowferry}
    compare_programs(context.row_count, context.round_count, programs)


def measure_phone_key(context: Context) -> None:
    """500 per request, with a phone number or an integer as primary key"""
    plain = RegisterBenchmark(context, context.row_count)
    programs = {"phone key": replace(plain, key="phone").run_rowferry, "plain": plain.run_rowferry}
    compare_programs(context.row_count, context.round_count, programs)


def measure_logging(context: Context) -> None:
    """500 per request, with and without a log line for every record"""
    plain = RegisterBenchmark(context, context.row_count)
    run_with_debug_log = partial(plain.run_rowferry, env={"RUST_LOG": "debug"})
    programs: dict[str, Callable[[], Sample]] = {"RUST_LOG=debug": run_with_debug_log, "plain": plain.run_rowferry}
    compare_programs(context.row_count, context.round_count, programs)


SCENARIOS: dict[str, Scenario] = {
    "register-batch": measure_batches,
    "register-dlt": measure_with_dlt,
    "register-single": measure_single_records,
    "register-single-idempotent": measure_idempotent_single_records,
    "register-slow-batch": measure_slow_batches,
    "register-slow-delivery": measure_slow_batches_unindexed,
    "register-slow-single": measure_slow_single_records,
    "register-ids": measure_remote_ids,
    "register-phone": measure_phone_key,
    "register-log": measure_logging,
}
