"""Copies `users` to DynamoDB with boto3 on a pool of threads. Arguments: PORT DATABASE ENDPOINT put|batch THREADS."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import boto3  # type: ignore[import-untyped]
import pymysql
from botocore.config import Config  # type: ignore[import-untyped]

Row = tuple[Any, ...]

PAGE_SIZE = 10_000
COLUMNS = "id, phone, email, name, country, balance, created_at"
SELECT_PAGE = f"SELECT {COLUMNS} FROM users WHERE id > %s ORDER BY id LIMIT {PAGE_SIZE}"

port, database, endpoint, mode, thread_count = sys.argv[1:]
# The low-level client without validation is boto3's fastest interface.
config = Config(max_pool_connections=int(thread_count), parameter_validation=False, proxies={})
client = boto3.client("dynamodb", region_name="eu-west-1", endpoint_url=endpoint, config=config)


def build_item(row: Row) -> dict[str, dict[str, str]]:
    key, phone, email, name, country, balance, created_at = row
    return {
        "id": {"N": str(key)},
        "phone": {"S": phone},
        "email": {"S": email},
        "name": {"S": name},
        "country": {"S": country},
        "balance": {"N": str(balance)},
        "created_at": {"S": created_at.isoformat()},
    }


def put_items(rows: list[Row]) -> None:
    for row in rows:
        client.put_item(
            TableName="users",
            Item=build_item(row),
            ConditionExpression="attribute_not_exists(#k)",
            ExpressionAttributeNames={"#k": "id"},
        )


def write_batch(rows: list[Row]) -> None:
    unprocessed = {"users": [{"PutRequest": {"Item": build_item(row)}} for row in rows]}
    while unprocessed := client.batch_write_item(RequestItems=unprocessed)["UnprocessedItems"]:
        time.sleep(0.05)


def read_batches() -> Iterator[list[Row]]:
    source = pymysql.connect(host="127.0.0.1", port=int(port), user="bench", password="bench", database=database)
    cursor = source.cursor()
    last_id = 0
    while cursor.execute(SELECT_PAGE, (last_id,)):
        rows = list(cursor.fetchall())
        last_id = rows[-1][0]
        yield from (rows[start : start + 25] for start in range(0, len(rows), 25))


with ThreadPoolExecutor(int(thread_count)) as pool:
    pending_writes: deque[Future[None]] = deque()
    for batch in read_batches():
        pending_writes.append(pool.submit(put_items if mode == "put" else write_batch, batch))
        if len(pending_writes) > PAGE_SIZE // 25:
            pending_writes.popleft().result()
    for future in pending_writes:
        future.result()
