"""Registers users with dlt: its fastest source backend, and a custom destination.

The destination posts each batch, and then writes its association rows.

Arguments: DB_PORT DATABASE API_URL BATCH CONCURRENCY
"""

import os
import sys
import tempfile
import threading
import uuid

import dlt
import orjson
import pymysql
import requests
from dlt.common.schema import TTableSchema
from dlt.common.typing import TDataItems
from dlt.sources.sql_database import sql_table

port, database, url, batch, concurrency = sys.argv[1:]
os.environ |= {
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "LOAD__WORKERS": concurrency,
    # Each file is loaded by one worker.
    "DATA_WRITER__FILE_MAX_ITEMS": "50000",
}
COLUMNS = ["id", "phone", "email", "name", "country", "balance", "created_at"]
thread_state = threading.local()


@dlt.destination(batch_size=int(batch), loader_file_format="parquet")
def register_users(items: TDataItems, _table: TTableSchema) -> None:
    if not hasattr(thread_state, "session"):
        thread_state.session = requests.Session()
        thread_state.session.trust_env = False
        thread_state.db = pymysql.connect(
            host="127.0.0.1", port=int(port), user="bench", password="bench", database=database, autocommit=True
        )
    rows = items.to_pylist()  # type: ignore[union-attr]
    keys = [row.pop("id") for row in rows]
    associations = [(key, str(uuid.uuid5(uuid.NAMESPACE_OID, str(key)))) for key in keys]
    users = [{"guid": guid, **row} for (_, guid), row in zip(associations, rows, strict=True)]
    thread_state.session.post(url, data=orjson.dumps({"users": users}, default=str)).raise_for_status()
    thread_state.db.cursor().executemany("INSERT INTO user_guid (id, guid) VALUES (%s, %s)", associations)


with tempfile.TemporaryDirectory() as directory:
    credentials = f"mysql+pymysql://bench:bench@127.0.0.1:{port}/{database}"
    users = sql_table(credentials, "users", backend="pyarrow", included_columns=COLUMNS)
    dlt.pipeline("register", pipelines_dir=directory, destination=register_users).run(users)
