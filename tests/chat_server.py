"""An OpenAI-compatible endpoint on loopback that follows a script."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL, HANG_UP = object(), object()


class Handler(BaseHTTPRequestHandler):
    """It ignores `n`, and answers with `server.script(last message)`.

    That is a text, which counts as cut off if it ends in `...`; a status; a status with a body, which
    may be bytes; `STALL`; or `HANG_UP`.
    """

    def do_GET(self):
        self.server.listings += 1
        self.send(200, {"object": "list", "data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((body, self.headers["Authorization"]))
        self.server.headers = self.headers
        reply = self.server.script(body["messages"][-1]["content"])
        if reply is STALL:
            self.rfile.read(1)
        elif isinstance(reply, int):
            self.send(reply, {"error": {"message": f"No: {self.headers['Authorization']}"}})
        elif isinstance(reply, tuple):
            self.send(*reply)
        elif reply is not HANG_UP:
            reason = "length" if reply.endswith("...") else "stop"
            self.send(200, {"choices": [{"message": {"content": reply}, "finish_reason": reason}]})

    def send(self, status, value):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def log_message(self, *_):
        pass


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.models, self.requests, self.listings = script, ["tiny"], [], 0
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for body, _ in self.requests]


@contextmanager
def chat_server(script=str.upper):
    with ChatServer(script) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
