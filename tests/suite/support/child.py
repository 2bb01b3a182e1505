"""A test program that acts as both a pipe and a command target. Each record's `note` selects its behavior.

A note is a fault name, a JSON result to return verbatim, or `echo`. With the prefix `once `, it applies only once.
As a target, the program appends every record to the file `stored` without deduplication.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any


def append_line(name: str, line: str) -> None:
    with open(name, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def get_note(record: dict[str, Any]) -> str:
    note = str(record.get("fields", record).get("note") or "")
    if not note.startswith("once "):
        return note
    marker_file = Path(f"fired-{record.get('guid') or record['id']}")
    if marker_file.exists():
        return ""
    marker_file.touch()
    return note.removeprefix("once ")


def inject_fault(note: str, record: dict[str, Any], response: dict[str, Any]) -> None:
    if note.endswith("die"):
        sys.exit(f"cannot go on with {json.dumps(record)}")
    elif note.endswith("hang"):
        append_line("hanging", str(os.getpid()))
        time.sleep(600)
    elif note.endswith("print_garbage"):
        print("Connecting...", flush=True)
    elif note.endswith("wrong_id"):
        response["id"] += 1
    elif note.endswith("extra_result"):
        response["results"].append({})
    elif note.endswith("flood_stderr"):
        print("flood_stderr\n" * 20_000, file=sys.stderr)


def build_result(operation: str, note: str, record: dict[str, Any]) -> object:
    if note.startswith(("{", "[")):
        return json.loads(note)
    if operation == "transform":
        return {"set": record} if note == "echo" else {}
    guid = record["guid"]
    if operation == "lookup":
        is_found = Path("finds-all").exists() or (Path("stored").exists() and guid in Path("stored").read_text())
        return {"found": is_found, "remote_id": f"id-{guid}"}
    if not note.startswith("drop and"):
        append_line("stored", json.dumps(record))
    return {"outcome": "done", "remote_id": f"id-{guid}"}


append_line("started", str(os.getpid()))
for line in sys.stdin.buffer:
    append_line("requests", line.decode().strip())
    request = json.loads(line, parse_int=float if "doubles" in sys.argv else int)
    response: dict[str, Any] = {"id": int(request["id"]), "results": []}
    for record in request["records"]:
        note = "" if request["op"] == "lookup" else get_note(record)
        response["results"].append(build_result(request["op"], note, record))
        inject_fault(note, record, response)
    print(json.dumps(response), flush=True)
