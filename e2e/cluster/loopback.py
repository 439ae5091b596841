"""HTTP calls to the cluster's loopback port."""

import json
import urllib.request
from http.client import HTTPException
from typing import Any

# A proxy in the user's environment can't reach this machine's loopback.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def answers(url: str) -> bool:
    try:
        with _DIRECT.open(url, timeout=10):
            return True
    except (OSError, HTTPException):
        return False


def post_json(url: str, body: object) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _DIRECT.open(request, timeout=300) as response:
        return json.load(response)
