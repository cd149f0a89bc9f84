"""A real MinIO server on loopback, and a gateway in front of it that injects faults."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

BUCKET = "bucket"
KEY, SECRET = "dummy-key-id", "dummy-secret-key"
INSTALLED = Path(__file__).parents[2] / ".minio/bin/minio"  # by `make minio`


def find_minio():
    return os.environ.get("ONWARD_TEST_MINIO") or shutil.which(INSTALLED)


def client_variables(port):
    """Without keys, or with another endpoint, a client would leave this machine."""
    endpoint = f"http://127.0.0.1:{port}"
    places = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"), endpoint)
    return {**places, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "NO_PROXY": "127.0.0.1"}


def foreign_variables():
    """The user's own, which no test may use."""
    return [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]


def use_only(port):
    """For a whole process, and those that it starts."""
    for name in foreign_variables():
        del os.environ[name]
    os.environ.update(client_variables(port))


@contextlib.contextmanager
def minio(folder, prefix=()):
    """Gives its port. `prefix` is a command that runs it, such as taskset."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    variables |= {"HOME": str(folder), "PATH": os.defpath}
    command = [*prefix, find_minio(), "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=variables, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


class Gateway(http.server.ThreadingHTTPServer):
    """`fault(method, path)` decides each request's fate.

    None passes it on. A number answers with that status, and "cut" closes the connection, both without asking the
    server. "lost" asks the server and drops its answer, "half" drops the answer's second half, and "flip" changes its
    last byte.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests = upstream, []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # a client that was killed


class _Handler(http.server.BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        self.server.requests.append((self.command, self.path, length))
        fate = self.server.fault(self.command, self.path)
        if fate == "cut" or len(body) < length:
            return
        if isinstance(fate, int):  # as S3 does, it quotes the request
            quoted = f"<Error><Code>Injected</Code><Request>{self.headers}</Request></Error>".encode()
            self.answer(fate, [("Content-Length", str(len(quoted)))], quoted)
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
        if fate == "half":
            content = content[: len(content) // 2]
        elif fate == "flip" and content:
            content = content[:-1] + bytes([content[-1] ^ 1])
        if fate != "lost":
            headers = [pair for pair in response.getheaders() if pair[0] not in ("Transfer-Encoding", "Connection")]
            self.answer(response.status, headers, content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve
