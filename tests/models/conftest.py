import hashlib
import importlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http


class LoopbackHub:
    """Enough of the Hub for downloads. `fault` maps a request's method and path to a status, "cut", or None."""

    def __init__(self, environment):
        self._environment = environment
        self.commits, self.heads, self.requests = {}, {}, []
        self.fault = lambda method, path: None

    def push(self, name, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit], self.heads[name] = files, commit
        return commit

    def set(self, **variables):
        for name, value in variables.items():
            self._environment.setenv(name, str(value))
        importlib.reload(constants)

    def answer(self, path):
        """The status, the commit and the body."""
        parts = path.removeprefix("/api/models").strip("/").split("/")
        name, (kind, revision, *rest) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        commit = self.heads.get(name) if revision == "main" else revision
        if name not in self.heads or commit not in self.commits:
            return 404, None, b""
        files = self.commits[commit]
        if kind == "revision":
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        elif kind == "tree":
            listing = [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files.items()]
        else:
            return (200, commit, files[file]) if (file := "/".join(rest)) in files else (404, commit, b"")
        return 200, commit, json.dumps(listing).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlparse(self.path).path)
        hub.requests.append(path)
        (status, commit, body), fault = hub.answer(path), hub.fault(self.command, path)
        self.send_response(fault if isinstance(fault, int) else status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if commit else "RepoNotFound")
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET" and fault != "cut":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            patch.delenv(name, raising=False)
        for module in (_http, file_download):  # which wait between their retries
            patch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        server.hub = LoopbackHub(patch)
        server.hub.set(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=tmp_path / "hf")
        server.hub.server = server
        yield server.hub
    importlib.reload(constants)
    server.shutdown()
    server.server_close()
