"""A rowferry pipe: converts the domain of each user's address to ASCII."""

import json
import sys
from typing import Any


def transform(row: dict[str, Any]) -> dict[str, Any]:
    if row["deleted_at"] is not None:
        return {"skip": "the user is deleted"}
    mailbox, _, domain = row["email"].rpartition("@")
    if not mailbox:
        return {"fail": "not an email address"}
    try:
        domain = domain.lower().encode("idna").decode()
    except UnicodeError:
        return {"fail": "not a domain name"}
    return {"set": {"email": f"{mailbox}@{domain}", "domain": domain}}


for line in sys.stdin.buffer:
    request = json.loads(line)
    results = [transform(row) for row in request["records"]]
    print(json.dumps({"id": request["id"], "results": results}), flush=True)
