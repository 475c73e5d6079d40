"""`agentr diagnose` on a user's own program, which keeps the conversation itself and is not repeatable."""

import json
import random

from tests.support import Scripted, agentr, sets

PROGRAM = """
import json, urllib.request, uuid

def run(task, base_url, api_key, **_):
    def ask(messages):
        body = json.dumps({"model": "m", "messages": messages}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as answer:
            return json.load(answer)["choices"][0]["message"]["content"]

    messages, said = [{"role": "user", "content": f"Ship to {task['city']}."}], []
    for _ in range(3):
        said.append(ask(messages))
        messages += [{"role": "assistant", "content": said[-1]}, {"role": "user", "content": f"ok {uuid.uuid4()}"}]
    if task["city"] == "Atlantis":
        raise ValueError("no such city")
    right = said[1] == f"ship city={task['city']} fast=no"
    return {"reward": float(right), "reason": "" if right else "It was sent by express."}
"""


def shipper(request):
    city = request.messages[0].content.removeprefix("Ship to ").rstrip(".")
    careful = city == "Oslo" or (request.temperature and random.Random(request.seed).random() < 0.4)
    return ["pack", f"ship city={city} fast={'no' if careful else 'yes'}", "It is sent."][len(request.messages) // 2]


def test_a_program_is_replayed_and_its_reason_is_shown(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: Scripted(shipper))
    (tmp_path / "shipping.py").write_text(PROGRAM)
    cities = {"Oslo": "north", "Rome": "south", "Faro": "south", "Atlantis": "west"}
    rows = [{"id": city, "city": city, "where": {"region": region}, "split": "test"} for city, region in cities.items()]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [
        "--env",
        "agent",
        "--model",
        "m",
        *sets(envs__agent__function="shipping.py:run", envs__agent__tasks="tasks.jsonl"),
    ]

    result = agentr("diagnose", *options, "--by", "where.region", "--json").json
    assert [(group["name"], group["tasks"]) for group in result["groups"]] == [
        ("ship: wrong fast", ["Rome", "Faro"]), ("crashes with ValueError", ["Atlantis"]),
    ]  # fmt: skip
    assert [(each["step"], each["confirmed"]) for each in result["findings"]] == [(2, True), (2, True), (None, False)]
    assert {each["value"]: each["score"] for each in result["by"]["scores"]} == {"south": 0, "west": 0, "north": 1}
    assert "Reason: It was sent by express." in agentr("diagnose", result["run"]).stdout

    (tmp_path / "shipping.py").write_text(PROGRAM + "# edited")
    assert agentr("diagnose", *options, "--out", result["run"]).exit_code == 2  # its findings would be stale
