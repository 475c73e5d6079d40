"""A Hub on the loopback interface. It answers the requests that huggingface_hub 2.8 makes for a commit over LFS."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standInToken"
COMMIT = "c" * 40


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # by type and id
        self.blobs = {}
        self.refuse = None  # requests whose path holds this get a 403

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body, token):
        if self.refuse and self.refuse in path:
            return 403, {"error": f"No write access for {token}"}
        if path.startswith("/blobs/"):
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token != TOKEN:
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{self.url}/blobs/new"}}}
            return 200, {"transfer": "basic", "objects": [one | upload for one in json.loads(body)["objects"]]}
        if found := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/\w+/(.+)", path):
            return 200, self.repos["dataset" if found[1] else "model", found[2]].files[found[3]]
        if found := re.fullmatch(r"/api/(dataset|model)s/([^/]+/[^/]+)(?:/(\w+)(?:/main)?)?", path):
            if (found[1], found[2]) not in self.repos:
                return 404, {"error": "Repository not found"}
            return self._repo_call(self.repos[found[1], found[2]], found[2], found[3], body)
        return 404, {"error": f"No route {path}"}

    def _create(self, asked):
        key = kind, name = asked.get("type", "model"), f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if key in self.repos else 200
        self.repos.setdefault(key, Repo(asked.get("visibility") == "private", {".gitattributes": b""}))
        return status, {"url": f"{self.url}/{'datasets/' * (kind == 'dataset')}{name}"}

    def _repo_call(self, repo, name, call, body):
        if call == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": COMMIT} for path in repo.files]
        if call == "preupload":
            paths = [one["path"] for one in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith((".parquet", ".safetensors")) else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if call == "settings":
            repo.private = json.loads(body)["visibility"] == "private"
        if call == "commit":
            for line in map(json.loads, body.splitlines()):
                key, value = line["key"], line["value"]
                if key == "deletedFile":
                    del repo.files[value["path"]]
                elif key != "header":
                    content = self.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                    repo.files[value["path"]] = content
            repo.commits += 1
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        return 200, {"id": name, "private": repo.private, "sha": COMMIT}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, reply = self.server.answer(unquote(urlsplit(self.path).path), body, token)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass
