"""A stand-in for Hugging Face on loopback, which serves local folders and records what is downloaded."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
TOKEN = "hf_opens_the_gated_models"
_ROUTE = re.compile(r"/(?:api/models/)?(?P<name>[^/]+/[^/?]+)(?:/(?P<verb>\w+)/(?P<revision>[^/?]+)/?(?P<file>[^?]*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.match(self.path)
        folder = route and self.server.models.get(route["name"])
        if not folder:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if route["revision"] not in (None, "main", COMMIT):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        if route["verb"] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            return self._reply(200, {}, json.dumps(tree).encode())
        if route["verb"] != "resolve":
            return self._reply(200, {}, json.dumps({"id": route["name"], "sha": COMMIT}).encode())
        if route["name"].startswith("gated/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET" and route["file"] in files:
            self.server.downloads.append(route["file"])
        if route["file"] not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = files[route["file"]]
        if self.command == "GET" and route["file"] in self.server.dropped:
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            return self.end_headers()
        return self._reply(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{_oid(data)}"'}, data)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serving(cache):
    """Fill in `models`, by name; one named gated/... needs TOKEN. `variables` point a process here.

    The download of a file that is named in `dropped` ends after its headers.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.models, server.downloads, server.dropped = {}, [], set()
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
