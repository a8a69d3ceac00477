"""As much of the hub's HTTP interface as a download uses, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit


def _entry(name, data, size=None):
    entry = {"type": "file", "path": name, "size": size or len(data), "oid": hashlib.sha1(data).hexdigest()}
    if name.endswith(".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": entry["size"], "pointerSize": 130}
    return entry


@contextmanager
def serving(repositories):
    """Serves {hub id: {file name: bytes}}. `sent` lists the GETs.

    `tamper` may change what a GET sends, and `sizes` the size that the listing gives a file.
    """
    hub = SimpleNamespace(commit="c" * 40, gated=False, sent=[], sizes={}, tamper=lambda name, data: data)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
            _, owner, name, action, _, file = [*path.split("/", 5), "", "", "", ""][:6]
            files = repositories.get(f"{owner}/{name}")
            if files is None:
                return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            if action == "tree":
                listing = [_entry(name, data, hub.sizes.get(name)) for name, data in files.items()]
                return self.answer(200, json.dumps(listing).encode())
            if action != "resolve":
                return self.answer(200, json.dumps({"id": f"{owner}/{name}", "sha": hub.commit}).encode())
            if hub.gated:
                return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
            entry, start = _entry(file, files[file]), int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
            data = files[file][start:]
            headers = {"X-Repo-Commit": hub.commit, "ETag": entry.get("lfs", entry)["oid"], "Content-Length": len(data)}
            if self.command == "GET":
                hub.sent.append((file, start))
                data = hub.tamper(file, data)
            return self.answer(206 if start else 200, data, headers)

        do_HEAD = do_GET

        def answer(self, status, body, headers=None):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()
