"""A rowferry command target: stores accounts through a library, here sqlite3."""

import json
import sqlite3
import sys
from typing import Any

accounts = sqlite3.connect(sys.argv[1])
accounts.execute(
    "CREATE TABLE IF NOT EXISTS account (id INTEGER PRIMARY KEY, guid TEXT UNIQUE, email TEXT UNIQUE, name TEXT)"
)


def send(record: dict[str, Any]) -> dict[str, Any]:
    fields = record["fields"]
    if "@" not in fields["email"]:
        return {"outcome": "reject", "message": "not an email address"}
    values = (record["guid"], fields["email"], fields["name"])
    try:
        added = accounts.execute("INSERT INTO account (guid, email, name) VALUES (?, ?, ?)", values)
    except sqlite3.IntegrityError as error:
        return {"outcome": "duplicate", "message": str(error)}
    return {"outcome": "done", "remote_id": added.lastrowid}


def lookup(record: dict[str, Any]) -> dict[str, Any]:
    row = accounts.execute("SELECT id FROM account WHERE guid = ?", (record["guid"],)).fetchone()
    return {"found": True, "remote_id": row[0]} if row else {"found": False}


for line in sys.stdin.buffer:
    request = json.loads(line)
    operation = {"send": send, "lookup": lookup}[request["op"]]
    # Commits before the response reports "done".
    with accounts:
        results = [operation(record) for record in request["records"]]
    print(json.dumps({"id": request["id"], "results": results}), flush=True)
