"""As much of W&B's server as its client needs to open, resume and finish one run. It listens on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = self.has_run = self.was_preempted = False
        self.launches = 0  # that have opened the run
        self._is_opening = False
        self.history, self.summary, self.exit_codes = [], "{}", []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @property
    def steps(self):
        return [json.loads(row)["train/global_step"] for row in self.history]

    def answer_query(self, query, variables):
        entity = {"id": "e", "name": "team"}
        run = {"id": "r", "name": variables.get("name"), "displayName": "run", "config": "{}"}
        if "RunResumeStatus" in query:
            self._is_opening = True
            run |= {"historyLineCount": len(self.history), "logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"}
            run |= {"summaryMetrics": self.summary, "historyTail": json.dumps(self.history[-1:])}
            run |= {"wandbConfig": '{"t": {}}'}
            return {"model": {"id": "p", "name": "project", "entity": entity, "bucket": run if self.has_run else None}}
        if "UpsertBucket" in query:
            self.launches += self._is_opening
            self.has_run, self._is_opening = True, False
            return {"upsertBucket": {"bucket": run | {"project": {"id": "p", "name": "project", "entity": entity}}}}
        if "CreateRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "v", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    def take_stream(self, request):
        files = request.get("files", {})
        self.history += files.get("wandb-history.jsonl", {}).get("content", [])
        self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]
        self.was_preempted |= bool(request.get("preempting"))
        if request.get("complete"):
            self.exit_codes.append(request.get("exitcode", 0))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.server.is_down:
            self.send_error(503)
            return
        reply = {}
        if self.path.endswith("file_stream"):
            self.server.take_stream(request)
        else:
            reply = {"data": self.server.answer_query(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass
