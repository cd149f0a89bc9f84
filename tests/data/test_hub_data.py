"""`hf:` entries, against the real `datasets` library and a Hub of the test's own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

OLD, NEW, OTHER = "a" * 40, "b" * 40, "c" * 40
# The libraries read their endpoint when they are imported, so they get a process of their own.
CLIENT = """
import json, sys, time
import datasets
from onward.data.origins import find_origins
from onward.data.rows import Reading
from onward.errors import OnwardError
from onward.settings.values import DataEntry

datasets.config.USE_PARQUET_EXPORT = False
time.sleep = lambda seconds: None
for line in sys.stdin:
    entry, commit = json.loads(line)
    try:
        [origin], _ = find_origins(DataEntry(**entry), {}, held_out=False, commit=commit)
        print(json.dumps([origin.commit, *(row.fields["text"] for row in origin.read(Reading()))]), flush=True)
    except OnwardError as error:
        print(error.exit_code, flush=True)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        commit = next((one for one in (OLD, NEW, OTHER) if one in path), self.server.main)
        files = {"README.md": b"A set.", "train.jsonl": json.dumps({"text": f"of {commit[0]}"}).encode()}
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
        if self.server.status != 200:
            self.reply(self.server.status, commit)
        elif "/own/set" not in path:
            self.reply(404, commit, error="RepoNotFound")
        elif path.endswith((f"/tree/{commit}", "/tree/main")):
            self.reply(200, commit, json.dumps(listing).encode())
        elif "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.reply(200, commit, json.dumps([one for one in listing if one["path"] in asked]).encode())
        elif path.startswith("/api/") and "/tree/" not in path:
            self.reply(200, commit, json.dumps({"id": "own/set", "sha": commit}).encode())
        elif path.rpartition("/")[2] in files:
            self.reply(200, commit, files[path.rpartition("/")[2]])
        else:
            self.reply(404, commit, error="EntryNotFound")

    do_HEAD = do_POST = do_GET

    def reply(self, status, commit, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.status = OLD, 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def load(hub, tmp_path):
    pytest.importorskip("datasets")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "TRANSFORMERS_"))}
    own = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", CLIENT], stdin=pipe, stdout=pipe, env=kept | own, text=True) as client:

        def load(path="hf:own/set", commit=None, **keys):
            print(json.dumps([{"path": path, **keys}, commit]), file=client.stdin, flush=True)
            return json.loads(client.stdout.readline())

        yield load


def test_a_dataset_stays_at_its_commit_through_a_push_and_an_outage(hub, load):
    assert load() == [OLD, "of a"]
    hub.main = NEW
    assert load(commit=OLD) == load(commit=OLD, revision="main") == [OLD, "of a"]
    assert load(commit=OLD, revision=NEW) == load() == [NEW, "of b"]
    assert load("hf:own/absent") == 2

    for hub.status in (429, 503):
        assert load(commit=OLD) == [OLD, "of a"], "though the cache holds a newer commit"
        assert load(commit=OTHER) == load("hf:own/uncached") == 75
    hub.status = 403
    assert load("hf:own/uncached") == 2
    hub.shutdown()
    hub.server_close()
    assert load(commit=OLD, split="train") == [OLD, "of a"]
    assert load("hf:own/uncached") == 75
