"""Writes users to a DynamoDB mock with 5 ms latency. The baseline is a threaded boto3 script with the same calls."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .context import BASELINES_DIRECTORY, Context, Scenario, run_job
from .measure import Sample, check_equal, compare_programs, run_timed
from .servers import start_mock_server

JOB_TEMPLATE = """
[source]
url = "%s"

[target]
kind = "dynamodb"
region = "eu-west-1"
endpoint = "%s"
on_conflict = "%s"

[[table]]
name = "users"

[table.fields]
"""
COLUMNS = ["id", "phone", "email", "name", "country", "balance", "created_at"]
FAKE_KEYS = {
    "AWS_ACCESS_KEY_ID": "FAKEKEY",
    "AWS_SECRET_ACCESS_KEY": "fake-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}
LATENCY_MS = 5


@dataclass(frozen=True)
class DynamoDbBenchmark:
    context: Context
    row_count: int
    batched: bool

    def run_rowferry(self, database: str, endpoint: str) -> Sample:
        on_conflict = "update" if self.batched else "fail"
        job = JOB_TEMPLATE % (self.context.source.build_url(database), endpoint, on_conflict)
        fields = "".join(f'{name} = "{{{{ row.{name} }}}}"\n' for name in COLUMNS)
        return run_job(self.context.create_job(job + fields), expected_done=self.row_count, env=FAKE_KEYS)

    def run_baseline(self, thread_count: int, database: str, endpoint: str) -> Sample:
        arguments = (self.context.source.port, database, endpoint, "batch" if self.batched else "put", thread_count)
        return run_timed([sys.executable, BASELINES_DIRECTORY / "dynamodb_boto3.py", *arguments], env=FAKE_KEYS)[0]

    def run_and_check(self, run_program: Callable[[str, str], Sample]) -> Sample:
        database = self.context.prepare_users(self.row_count)
        with start_mock_server("demo-dynamodb", LATENCY_MS) as service:
            sample = run_program(database, service.url)
            counters = service.fetch_counters()
        expected = self.context.source.execute_sql(f"SELECT COUNT(*), SUM(id) FROM {database}.users")
        check_equal("item count and sum of ids", f"{counters['items']}\t{counters['checksum']}", expected)
        check_equal("conditional writes", counters["conditional_puts"], 0 if self.batched else self.row_count)
        return sample

    def compare_with_baselines(self) -> None:
        programs = {"rowferry": partial(self.run_and_check, self.run_rowferry)}
        if self.context.include_baselines:
            for thread_count in (16, 64):
                run_boto3 = partial(self.run_baseline, thread_count)
                programs[f"dynamodb_boto3.py, {thread_count} threads"] = partial(self.run_and_check, run_boto3)
        compare_programs(self.row_count, self.context.round_count, programs)


def measure_puts(context: Context) -> None:
    """Conditional PutItem, 5 ms latency, on a fortieth of the rows"""
    DynamoDbBenchmark(context, context.row_count // 40, batched=False).compare_with_baselines()


def measure_batches(context: Context) -> None:
    """BatchWriteItem, 5 ms latency, on a quarter of the rows"""
    DynamoDbBenchmark(context, context.row_count // 4, batched=True).compare_with_baselines()


SCENARIOS: dict[str, Scenario] = {"dynamodb-put": measure_puts, "dynamodb-batch": measure_batches}
