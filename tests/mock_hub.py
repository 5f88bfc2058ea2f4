"""As much of the Hugging Face hub's HTTP API as a download uses, for one model."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME, COMMIT = "owner/name", "c0" * 20


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # bytes, by name
        self.refusals = {}  # a status and an error code, by a part of the path
        self.paths = []  # that were asked for


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.paths.append(path)
        blobs = {name: hashlib.sha1(data).hexdigest() for name, data in hub.files.items()}
        name = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")
        if refusal := next((each for part, each in hub.refusals.items() if part in path), None):
            self.answer(b"", refusal[0], {"X-Error-Code": refusal[1]})
        elif name in hub.files:
            self.answer(hub.files[name], 200, {"ETag": f'"{blobs[name]}"', "X-Repo-Commit": COMMIT})
        elif path == f"/api/models/{NAME}/tree/{COMMIT}":
            tree = [
                {"type": "file", "path": name, "size": len(hub.files[name]), "oid": blob}
                for name, blob in blobs.items()
            ]
            self.answer(json.dumps(tree).encode())
        elif path in (f"/api/models/{NAME}/revision/{each}" for each in ("main", COMMIT)):
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        else:
            self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound" if NAME in path else "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
