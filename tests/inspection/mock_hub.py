"""A stand-in for the Hugging Face hub on loopback, with one repository: `team/model`."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests = {}, []
        self.token = self.store_url = None
        self.failures = self.sent_bytes = 0
        self.serves_ranges = self.lists_sizes = True


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, authorization = self.server, self.headers.get("Authorization")
        hub.requests.append((self.path, authorization))
        listing = re.fullmatch(r"/api/models/team/model/revision/(.+)\?blobs=true", self.path)
        file = self.path.removeprefix(f"/team/model/resolve/{COMMIT}/")
        if hub.failures:
            hub.failures -= 1
            self.answer(503)
        elif listing and listing[1] not in ("main", "refs%2Fpr%2F1", COMMIT):
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif listing:
            siblings = [
                {"rfilename": name, "size": len(content) if hub.lists_sizes else None}
                for name, content in hub.files.items()
            ]
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif file not in hub.files:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.token and authorization != f"Bearer {hub.token}":
            self.answer(403 if authorization else 401, headers={"X-Error-Code": "GatedRepo"})
        elif hub.store_url and file.endswith(".safetensors"):
            self.answer(302, headers={"Location": hub.store_url + self.path})
        elif hub.serves_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.answer(206, hub.files[file][first : last + 1])
        else:
            self.answer(200, hub.files[file])

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent_bytes += len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
