"""The manual stays true: its README and tutorial run, and its links, commands and settings exist."""

import json
import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from agentr.cli.main import main
from agentr.config import Settings, load_settings
from agentr.importers.formats import FORMATS
from tests.samplers.fake_server import FakeServer, chat
from tests.support import ROOT, Scripted, agentr, in_background, rows_of, sets

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
VERBS = {"packed": "cancel", "shipped": "recall", "delivered": "refund"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1]


@EACH_PAGE
def test_every_relative_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@EACH_PAGE
def test_every_flag_setting_script_and_recipe_on_a_page_exists(page):
    text = page.read_text(encoding="utf-8")
    for name, rest in re.findall(r"\bagentr ([a-z-]+)([^`#\n]*)", text.replace("\\\n", " ")):
        if name != "import" or "--" in rest:  # `from agentr import ...` is no command
            known = {flag for parameter in main.commands[name].params for flag in parameter.opts}
            assert set(re.findall(r"--[\w-]+", rest)) <= known, f"agentr {name}{rest}"
    sections = {name: keys for name, keys in Settings().model_dump().items() if isinstance(keys, dict) and keys}
    for section, key in re.findall(rf"(?:`|--set )({'|'.join(sections)})\.(?!jsonl?\b|py\b)(\w+)", text):
        assert key in sections[section], f"{section}.{key}"
    for path in re.findall(r"\b(?:scripts|configs)/[\w/-]+\.\w+", text):
        assert (ROOT / path).exists(), path


def test_every_page_that_the_code_names_exists():
    files = [path for folder in ("agentr", "configs", "envs", "scripts") for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text(encoding="utf-8") for path in files if path.suffix in (".py", ".toml", ".sh", ".html")]
    named = set(re.findall(r"\bdocs/[\w-]+\.md", "\n".join(texts)))
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_log_format_that_contributing_shows_reads_its_log(tmp_path):
    module = {}
    exec(block(ROOT / "CONTRIBUTING.md", "python"), module)
    dialogue = [{"role": "user", "content": "Help."}, {"role": "assistant", "content": "Done."}]
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"ticket": "7", "dialogue": dialogue, "solved": True}))
    with mock.patch("agentr.importers.episodes.FORMATS", (module["FORMAT"], *FORMATS)):
        imported = agentr("import", log, "--out", tmp_path / "run", "--json").json
    assert (imported["format"], imported["good"]) == ("helpdesk", 1)


def test_the_readme_lists_every_page_and_every_recipe_is_named():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]
    text = "".join(path.read_text(encoding="utf-8") for path in [*PAGES, *ROOT.glob("scripts/**/*.py")])
    named = set(re.findall(r"[\w-]+\.toml", text))
    assert not [recipe.name for recipe in ROOT.glob("configs/*.toml") if recipe.name not in named]


def test_the_readmes_revision_is_what_its_command_prints(monkeypatch):
    monkeypatch.chdir(ROOT)
    readme = PAGES[0].read_text(encoding="utf-8")
    command, shown = re.search(r"^\$ agentr (show .*?)\n\.\.\.\n(.*?)```", readme, re.DOTALL | re.MULTILINE).groups()
    assert "TRAINED" in shown and shown in agentr(*shlex.split(command)).stdout


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Work in a copy of the examples, where `python` is this one."""
    for folder in ("configs", "envs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def run(line, *more):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "agentr"
    result = agentr(*arguments, *more)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def test_the_readme_and_the_tutorial_begin_with_a_diagnosis_that_needs_no_model(clone):
    tutorial = ROOT / "docs/tutorial.md"
    serve, diagnose, report = (line.partition("#")[0].strip() for line in commands(PAGES[0])[1:4])
    assert [serve, diagnose, report] == commands(tutorial)[:3]
    assert load_settings("configs/refunds.toml").server[0].endswith(":8765/v1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*shlex.split(serve.removesuffix("&")), str(port)]) as server:
        try:
            found = run(diagnose, "--server", f"http://127.0.0.1:{port}/v1")  # retried until the server is up
        finally:
            server.terminate()
    assert block(tutorial, "text") in found and "11 of 20 episodes failed" in found
    assert "runs/refunds/report.html" in run(report)


def test_the_readmes_agent_is_trained_and_exported(tiny_model, clone, monkeypatch):
    """A script plays: it is wrong when greedy and in half of its samples, until it has an adapter."""
    client = """import json, os, urllib.request as web
def my_agent(question):
    body = json.dumps({"model": "mine", "messages": [{"role": "user", "content": question}]}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    answer = web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
    return json.load(answer)["choices"][0]["message"]["content"]
"""
    Path("agent.py").write_text(client + block(PAGES[0], "python"))
    splits = ("train", "train", "validation", "test")
    tasks = [{"id": n, "split": split, "question": f"Say {n}", "answer": str(n)} for n, split in enumerate(splits)]
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))

    def reply(request):
        right = player.adapter or (request.temperature and random.Random(request.seed).random() < 0.5)
        return request.messages[-1].content.removeprefix("Say ") if right else "No."

    player = Scripted(reply)
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: player)
    train, export = commands(PAGES[0])[-2:]
    small = sets(iters=1, train__epochs=1, search__rollouts=4, search__simulations=2)
    assert "Best on validation tasks: iteration 1" in run(train, "--model", tiny_model, *small)
    run(export)
    assert Path("runs/mine/plan.json").exists() and Path("adapter/adapter_model.safetensors").exists()


class Clerk(Scripted):
    """Plays the example agent: never right without an adapter, often after the warm start, and then always."""

    def __init__(self):
        super().__init__(self.reply)

    def reply(self, request):
        skill = 0 if self.adapter is None else 0.7 if "iter-00" in str(self.adapter) else 1
        if random.Random(request.seed).random() >= skill:
            return "refund 0"
        seen = "\n".join(message.content for message in request.messages if message.role == "user")
        if found := re.search(r"Order (\d+) is (\w+)", seen):
            return f"{VERBS[found[2]]} {found[1]}"
        if found := re.search(r"has order (\d+)", seen):
            return f"status {found[1]}"
        return f"find {seen.split()[0]}"


def test_the_tutorial_goes_from_a_failing_agent_to_a_served_adapter(tiny_model, clone, monkeypatch):
    """A script plays, and a tiny model is trained. `check` samples from that model, and a stand-in serves."""
    small = sets(tasks=3, iters=1, eval__tasks=3, eval__validation_tasks=3, warm_start__epochs=1)
    *steps, serve, call = commands(ROOT / "docs/tutorial.md")[3:]
    printed = []
    for line in steps:
        more = ["--model", tiny_model, *small] if "--config" in line else []
        with monkeypatch.context() as patch:
            if line.startswith("agentr check"):
                more += sets(tasks=1, search__simulations=1, sampling__max_tokens=4)
            else:
                patch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: Clerk())
            printed.append(run(line, *more))
    checked, _, failure, trained, revision, compared, _, mended, _ = printed
    assert "Error: no such order." in failure and "Forecast" in checked
    assert "Best on validation tasks: iteration 1" in trained
    assert "the step that is blamed" in revision and re.search(r"^TRAINED .*That was wrong", revision, re.MULTILINE)
    assert "Score +1.00" in compared and "mended" in mended

    assert serve.startswith(f"vllm serve {load_settings('configs/agent-cpu.toml').model} ")
    name, adapter = re.search(r"--lora-modules (\S+)=(\S+)", serve).groups()
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter)
    assert any(weight.any() for key, weight in model.named_parameters() if "lora_B" in key)

    task = rows_of("envs/returns_tasks.jsonl")[-1]
    replies = [f"find {task['customer']}", f"status {task['order']}", f"{VERBS[task['status']]} {task['order']}"]
    with in_background(FakeServer(*map(chat, replies))) as server:
        assert "http://127.0.0.1:8000/v1" in call
        call = call.replace("http://127.0.0.1:8000/v1", server.url)
        reward = subprocess.run(["bash", "-c", call], capture_output=True, text=True, check=True)
    assert reward.stdout == "1.0\n" and {body["model"] for body in server.bodies} == {name}
