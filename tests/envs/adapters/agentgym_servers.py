"""Loopback stand-ins for AgentGym's servers: one held to recorded exchanges, and a small one of our own."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from agentr.envs.adapters.agentgym import server as client


@contextmanager
def serving(answer):
    """`answer(method, path, query, body)` gives a status and a reply, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            address = urlsplit(self.path)
            query = {key: int(value) for key, value in parse_qsl(address.query)} or None
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            result = answer(self.command, address.path, query, json.loads(content) if content else None)
            if result is not None:
                status, reply = result
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write((reply if status == 500 else json.dumps(reply)).encode())

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield url
        finally:
            server.shutdown()
            client._HANDLES.pop(url, None)  # a later test may get the same port


class Recording:
    """Answers only requests that were recorded, exactly; equal requests get their answers in the recorded order."""

    def __init__(self, exchanges):
        self.exchanges = list(exchanges)
        self.unrecorded = []

    def __call__(self, *request):
        matches = [
            row for row in self.exchanges if (row["method"], row["path"], row["query"], row["request"]) == request
        ]
        if not matches:
            self.unrecorded.append(request)
            return 500, "not recorded"
        if len(matches) > 1:
            self.exchanges.remove(matches[0])
        return matches[0]["status"], matches[0]["response"]


class Counting:
    """A game in the TextCraft dialect: three `get`s win. `trouble(path, body)` may answer in its place."""

    greeting = "This is environment TextCraft."

    def __init__(self, can_close=True):
        self.can_close = can_close
        self.trouble = lambda path, body: False
        self.lock = threading.Lock()
        self.created = self.closed = self.most_open = 0
        self.restart()

    def restart(self):
        self.counts, self.next_handle = {}, 0

    def __call__(self, method, path, query, body):
        with self.lock:
            result = self.answer(path, body)
        trouble = self.trouble(path, body)  # after the work is done, as when only the reply is lost
        return result if trouble is False else trouble

    def answer(self, path, body):
        if path == "/":
            return 200, self.greeting
        if path == "/create":
            handle, self.next_handle = self.next_handle, self.next_handle + 1
            self.counts[handle] = 0
            self.created += 1
            self.most_open = max(self.most_open, len(self.counts))
            return 200, {"id": handle}
        if path == "/close":
            if not self.can_close:
                return 404, {"detail": "Not Found"}
            self.closed += 1
            return 200, self.counts.pop(body["id"], None) is not None
        if body["id"] not in self.counts:
            return 200, {"error": f"The id {body['id']} is not valid."}
        if path == "/reset":
            self.counts[body["id"]] = 0
            return 200, {"observation": f"Goal {body['data_idx']}"}
        if body["action"] != "get":
            return 200, {"observation": f"Could not execute {body['action']}", "reward": 0, "done": False}
        count = self.counts[body["id"]] = self.counts[body["id"]] + 1
        return 200, {"observation": f"Got {count}", "reward": int(count == 3), "done": count == 3}


def scripted(greeting, replies):
    """A server that gives each path its listed replies in turn, and then the last one again."""

    def answer(method, path, query, body):
        listed = {"/": [greeting], **replies}.get(path)
        if listed is None:
            return 404, {"detail": "Not Found"}
        reply = listed.pop(0) if len(listed) > 1 else listed[0]
        return (500, "Internal Server Error") if reply == 500 else (200, reply)

    return answer
