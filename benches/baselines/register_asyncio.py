"""Baseline: a tuned asyncio script with no ledger. Arguments: DB_PORT DATABASE API_URL BATCH CONCURRENCY."""

import asyncio
import sys
import uuid
from typing import Any

import aiohttp
import asyncmy
import orjson
import uvloop

PORT = int(sys.argv[1])
DATABASE = sys.argv[2]
URL = sys.argv[3]
BATCH = int(sys.argv[4])
CONCURRENCY = int(sys.argv[5])
NAMESPACE = uuid.uuid4()
SELECT_PAGE = (
    "SELECT id, phone, email, name, country, balance, created_at FROM users WHERE id > %s ORDER BY id LIMIT 10000"
)

# None marks the end of a queue.
SendQueue = asyncio.Queue[list[tuple[Any, ...]] | None]
AssociationQueue = asyncio.Queue[list[tuple[int, str]] | None]


async def open_cursor() -> asyncmy.cursors.Cursor:
    db = await asyncmy.connect(
        host="127.0.0.1", port=PORT, user="bench", password="bench", db=DATABASE, autocommit=True
    )
    return db.cursor()


async def read_rows(send_queue: SendQueue) -> None:
    db = await open_cursor()
    last_id = 0
    while await db.execute(SELECT_PAGE, (last_id,)):
        rows = await db.fetchall()
        last_id = rows[-1][0]
        for start in range(0, len(rows), BATCH):
            await send_queue.put(rows[start : start + BATCH])
    for _ in range(CONCURRENCY):
        await send_queue.put(None)


async def send_users(http: aiohttp.ClientSession, send_queue: SendQueue, association_queue: AssociationQueue) -> None:
    while rows := await send_queue.get():
        users = [
            {
                "guid": str(uuid.uuid5(NAMESPACE, str(row[0]))),
                "phone": row[1],
                "email": row[2],
                "name": row[3],
                "country": row[4],
                "balance": str(row[5]),
                "created_at": row[6],
            }
            for row in rows
        ]
        async with http.post(URL, data=orjson.dumps({"users": users})) as response:
            assert len(orjson.loads(await response.read())["results"]) == len(users)
        association_queue.put_nowait([(row[0], user["guid"]) for row, user in zip(rows, users)])  # noqa: B905


async def write_associations(association_queue: AssociationQueue) -> None:
    db = await open_cursor()
    buffered: list[tuple[int, str]] = []
    received: list[tuple[int, str]] | None = []
    while received is not None:
        received = await association_queue.get()
        buffered += received or []
        if buffered and (len(buffered) >= 10000 or not received):
            await db.executemany("INSERT INTO user_guid (id, guid) VALUES (%s, %s)", buffered)
            buffered = []


async def main() -> None:
    send_queue: SendQueue = asyncio.Queue(20000 // BATCH + CONCURRENCY)
    association_queue: AssociationQueue = asyncio.Queue()
    connector = aiohttp.TCPConnector(limit=CONCURRENCY)
    async with aiohttp.ClientSession(connector=connector, headers={"Content-Type": "application/json"}) as http:
        association_writer = asyncio.create_task(write_associations(association_queue))
        await asyncio.gather(
            read_rows(send_queue), *(send_users(http, send_queue, association_queue) for _ in range(CONCURRENCY))
        )
        association_queue.put_nowait(None)
        await association_writer


uvloop.run(main())
