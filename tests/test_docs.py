"""The manual stays true: its tutorial runs, and its links, commands and settings exist."""

import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from agentr.cli.main import main
from agentr.config import Settings, load_settings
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


def test_the_tutorial_goes_from_a_failing_agent_to_a_served_adapter(tiny_model, tmp_path, monkeypatch):
    """A script plays, and a tiny model is trained. `check` samples from that model, and a stand-in serves."""
    for folder in ("configs", "envs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    small = sets(tasks=3, iters=1, eval__tasks=3, eval__validation_tasks=3, warm_start__epochs=1)
    *steps, serve, call = commands(ROOT / "docs/tutorial.md")
    printed = []
    for line in steps:
        program, *arguments = shlex.split(line)
        assert program == "agentr"
        if "--config" in arguments:
            arguments += ["--model", tiny_model, *small]
        with monkeypatch.context() as patch:
            if arguments[0] == "check":
                arguments += sets(tasks=1, search__simulations=1, sampling__max_tokens=4)
            else:
                patch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: Clerk())
            result = agentr(*arguments)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        printed.append(result.stdout)
    _, failure, checked, trained, revision, report, compared, _ = printed
    assert "Error: no such order." in failure and "Forecast" in checked
    assert "Best on validation tasks: iteration 1" in trained
    assert "the step that is blamed" in revision and re.search(r"^TRAINED .*That was wrong", revision, re.MULTILINE)
    assert "runs/returns/report.html" in report and "Score +1.00" in compared

    assert serve.startswith(f"vllm serve {load_settings('configs/agent-cpu.toml').model} ")
    name, adapter = re.search(r"--lora-modules (\S+)=(\S+)", serve).groups()
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter)
    assert any(weight.any() for key, weight in model.named_parameters() if "lora_B" in key)

    task = rows_of("envs/returns_tasks.jsonl")[-1]
    replies = [f"find {task['customer']}", f"status {task['order']}", f"{VERBS[task['status']]} {task['order']}"]
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with in_background(FakeServer(*map(chat, replies))) as server:
        assert "http://127.0.0.1:8000/v1" in call
        call = call.replace("http://127.0.0.1:8000/v1", server.url)
        reward = subprocess.run(["bash", "-c", call], env=variables, capture_output=True, text=True, check=True)
    assert reward.stdout == "1.0\n" and {body["model"] for body in server.bodies} == {name}
