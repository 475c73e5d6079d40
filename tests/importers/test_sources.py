import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest

from agentr.errors import UsageError
from agentr.importers import sources
from agentr.importers.conversations import read_conversations
from agentr.importers.counts import ReadCounts

CARD = """---
tags: [{tag}]
configs:
- config_name: revision
  default: true
  data_files:
  - {{split: train, path: "revision/train-*.jsonl"}}
  - {{split: validation, path: "revision/validation-*.jsonl"}}
- config_name: good
  data_files: good/*.jsonl
---
A card.
"""


def row(text):
    return json.dumps({"prompt": "a", "completion": text}) + "\n"


def dataset(tag):
    files = {
        "revision/train-0.jsonl": row("r0"),
        "revision/train-1.jsonl": row("r1"),
        "revision/validation-0.jsonl": row("held out"),
        "good/train-0.jsonl": row("g0"),
        "dataset_info.json": "{}",
        ".cache/copy.jsonl": row("hidden"),
    }
    return files | ({"README.md": CARD.format(tag=tag)} if tag else {})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def replies(source, counts=None):
    return [row.messages[-1].content for row in read_conversations(source, ReadCounts() if counts is None else counts)]


@pytest.fixture(autouse=True)
def hub_requests(monkeypatch):
    asked = []
    monkeypatch.setattr(sources, "hub_files", lambda *request: asked.append(request[:3]) or [])
    return asked


@pytest.mark.parametrize(
    ("tag", "selection", "expected"),
    [
        ("agent-r", "", ["g0", "r0", "r1"]),
        ("other", "", ["r0", "r1"]),
        (None, "", ["g0", "r0", "r1"]),
        ("agent-r", ":good", ["g0"]),
        (None, ":good", ["g0"]),
        ("agent-r", "::validation", ["held out"]),
        (None, ":revision:validation", ["held out"]),
    ],
)
def test_a_folder_gives_its_training_files(tag, selection, expected, tmp_path):
    write(tmp_path, dataset(tag))
    counts = ReadCounts()
    assert replies(f"{tmp_path}{selection}", counts) == expected
    assert counts.files == {"skipped: file of another config or split": 4 - len(expected)}


@pytest.mark.parametrize(
    ("files", "selection", "message"),
    [
        (dataset("other"), ":god", "It has revision, good"),
        (dataset("other"), "::test", "no split test. Choose from train, validation"),
        ({"README.md": CARD.format(tag="a"), "good/0.jsonl": ""}, "", "lists revision/train"),
        ({"README.md": "---\nconfigs: [1\n---", "a.jsonl": ""}, "", "not a valid dataset card"),
        ({"test.jsonl": ""}, "", "no file for split train"),
        ({"rows.txt": ""}, "", "holds no JSON"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(files, selection, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(UsageError, match=message):
        replies(f"{tmp_path}{selection}")


@pytest.mark.parametrize(
    "source",
    ["rows", "rows.jsonl", "dta/rows.jsonl", "dta/rows.jsnol", "data/export", "./a/b", "~/a", "a/b/c", "x" * 999],
)
def test_a_mistyped_path_never_reaches_the_hub(source, tmp_path, monkeypatch, hub_requests):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(UsageError, match="no such file"):
        replies(source)
    assert hub_requests == []


def test_a_saved_dataset_gives_its_training_split_and_not_its_caches(tmp_path):
    splits = {name: datasets.Dataset.from_list([json.loads(row(name))]) for name in ("train", "holdout")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda _: {"completion": "cached"})
    counts = ReadCounts()
    assert replies(str(tmp_path), counts) == replies(str(tmp_path / "train")) == ["train"]
    assert counts.files == {"skipped: file of another config or split": 1}
    assert replies(f"{tmp_path}::holdout") == replies(str(next(tmp_path.glob("holdout/data-*")))) == ["holdout"]
    with pytest.raises(UsageError, match="Choose from holdout, train"):
        replies(f"{tmp_path}::test")


def test_a_table_is_data_only_in_a_folder_with_nothing_else(tmp_path):
    write(tmp_path, {"train.csv": "prompt,completion\na,table\n"})
    assert replies(str(tmp_path)) == ["table"]
    write(tmp_path, {"train.jsonl": row("lines")})
    counts = ReadCounts()
    assert (replies(str(tmp_path), counts), counts.files) == (["lines"], {"skipped: file in another format": 1})


def test_without_a_card_only_held_out_files_are_left_out(tmp_path):
    write(tmp_path, {"Train.jsonl": row("a"), "more.jsonl": row("b"), "Test.jsonl": row("held out"), "log.txt": ""})
    assert replies(str(tmp_path)) == ["a", "b"]


def test_hub_ids(tmp_path, monkeypatch, hub_requests):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for source in ("me/chat-v1.5", "me/chat:good", "me/chat::train_sft", "hf:data/chat.json:a:b"):
        replies(source)
    assert hub_requests == [
        ("me/chat-v1.5", None, None),
        ("me/chat", "good", None),
        ("me/chat", None, "train_sft"),
        ("data/chat.json", "a", "b"),
    ]


TURNS = [("human", "a"), ("gpt", "mistake"), ("human", "b"), ("gpt", "recovery")]
ORIGIN = {"id": "1", "kind": "good", "env": "roof", "task": "0", "iteration": 1}
ON_THE_HUB = {
    "me/roof": dataset("agent-r") | {"good/train-0.jsonl": row("g0") + "{}"},
    "me/sharegpt": {
        "train.jsonl": json.dumps(ORIGIN | {"conversations": [{"from": who, "value": text} for who, text in TURNS]}),
    },
}


class StandInHub(BaseHTTPRequestHandler):
    """The two routes that huggingface_hub uses to list and to fetch a dataset's files."""

    def do_GET(self):
        repo, commit = "me/sharegpt" if "me/sharegpt" in self.path else "me/roof", "a" * 40
        files = ON_THE_HUB[repo]
        self.server.paths.append(self.path)
        name = self.path.removeprefix(f"/datasets/{repo}/resolve/{commit}/")
        status, body = 503 if "me/busy" in self.path else 404, ""
        if self.path == f"/api/datasets/{repo}":
            siblings = [{"rfilename": name} for name in files]
            status, body = 200, json.dumps({"id": repo, "sha": commit, "siblings": siblings})
        elif name in files:
            status, body = 200, files[name]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{sha1(body.encode()).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


# The client fixes its endpoint and cache when it is imported, so it gets a process of its own.
CLIENT = """
import sys
from agentr.errors import AgentRError
from agentr.importers.counts import ReadCounts
from agentr.importers.conversations import read_conversations
for source in sys.argv[1:]:
    try:
        print([m.content for row in read_conversations(source, ReadCounts()) for m in row.messages if m.loss])
    except AgentRError as error:
        print(error.exit_status, error)
"""


def test_the_real_hub_client_against_a_stand_in(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandInHub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", CLIENT, "me/roof:revision", "me/sharegpt", "me/roof", "me/missing", "me/busy"]
        try:
            done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr
    read, exported, bad_row, missing, busy = done.stdout.splitlines()
    assert read == "['r0', 'r1']"
    assert exported == "['recovery']"
    assert bad_row.startswith("2 me/roof/good/train-0.jsonl, line 2: expected messages")
    assert missing.startswith("2 Cannot read me/missing: no such file or folder, and the Hub has no such dataset")
    assert busy.startswith("1 ") and "status 503" in busy
    assert not any("validation" in path for path in server.paths)
