"""Prints the Authorization header that AWS's own signer gives each request of the JSON list in the file argument."""

import json
import sys
from pathlib import Path

from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]
from botocore.credentials import Credentials  # type: ignore[import-untyped]

for call in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")):
    request = AWSRequest("POST", call["url"], call["headers"], call["body"].encode())
    # `add_auth` would take the present time, and not the request's.
    request.context["timestamp"] = call["headers"]["x-amz-date"]
    signer = SigV4Auth(Credentials(call["key"], call["secret"]), "dynamodb", call["region"])
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    print(signer._inject_signature_to_request(request, signature).headers["Authorization"])
