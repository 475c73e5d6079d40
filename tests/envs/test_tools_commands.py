"""Reply grammars and tools, through the commands and the chat templates."""

import asyncio
import json
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from datetime import date

import pytest

from agentr.chat.calls import STANDARD, FieldSyntax, JsonSyntax
from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.template import ESCAPED, ChatTemplate
from agentr.chat.turns import conversation
from agentr.commands.check.environment import EnvironmentCheck
from agentr.commands.check.findings import Findings
from agentr.config import Settings
from agentr.envs.episode import Episode
from agentr.errors import UsageError
from agentr.model.source import ModelText
from agentr.samplers.base import Completion, Generated, Request
from agentr.samplers.tokens import TokenSampler
from agentr.store.samples import read_samples
from tests import tiny
from tests.chat.test_template import family, trained_text
from tests.envs.test_tools import Ledger
from tests.envs.tool_worlds import LLAMA_STYLE, QWEN_STYLE, Brackets, Door
from tests.support import ROOT, Scripted, actor_of, agentr, pool_of, rows_of, sets

WORLDS = f"{ROOT}/tests/envs/tool_worlds.py"
BARE = JsonSyntax("", "", "parameters")
STYLES = {"qwen": (QWEN_STYLE, STANDARD), "llama": (LLAMA_STYLE, BARE), "plain": (tiny.CHATML, STANDARD)}
SEARCH = sets(search__simulations=3, search__width=4, search__rollouts=2, search__depth=3)


@pytest.fixture
def actor(monkeypatch):
    def install(policy):
        sampler = Scripted(policy)
        monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda *arguments, **options: sampler)
        return sampler

    return install


def raffle_player(syntax):
    def policy(request):
        drawn = re.findall(r"\b[0-9a-f]{8}\b", " ".join(message.content for message in request.messages))
        right = drawn[-1] if drawn else syntax.write(Call("ticket", {}))
        text = random.Random(request.seed).choice([right, right, syntax.write(Call("raffle", {}))])
        return Completion(text, syntax=syntax)

    return policy


@pytest.mark.parametrize("style", STYLES)
def test_sampling_and_training_see_one_prompt(style, actor, tmp_path, monkeypatch):
    source, syntax = STYLES[style]
    model, run, log = tiny.save(tmp_path / "model"), tmp_path / "run", tmp_path / "tickets"
    (tokenizer := tiny.tokenizer(source)).save_pretrained(model)
    template = ChatTemplate(tokenizer, date.today())
    monkeypatch.setenv("TICKET_LOG", str(log))
    sampler = actor(raffle_player(syntax))
    built = agentr("build-trees", "--env", f"{WORLDS}:Raffle", "--model", model, "--out", run, *SEARCH, "--json")
    assert built.exit_code == 0 and built.json["solved_tasks"] == 2 and built.json["tool_errors"], built.output
    drawn = log.read_text()
    assert agentr("splice", run, "--judge", "value").exit_code == 0
    assert log.read_text() == drawn

    sampled = {tokenizer.decode(template.prompt(request.conversation)) for request in sampler.requests}
    mark = {"qwen": "Functions: [", "llama": "Call in JSON: [", "plain": "<tools>\n{"}[style]
    assert all(prompt.count("Draw a ticket.") == 1 and mark in prompt for prompt in sampled)
    assert any(("ipython" if style == "llama" else "<tool_response>") in prompt for prompt in sampled)
    stored = list(read_samples(run / "iter-01/samples.jsonl"))
    assert {row.kind for row in stored} == {"good", "revision"}
    for row in stored:
        messages = row.conversation.messages
        trained = [index for index, message in enumerate(messages) if message.loss]
        assert messages[trained[0]].reflection == (row.kind == "revision")
        for index in trained if row.kind == "good" else trained[:1]:
            at_the_cap = sum(message.role == "assistant" for message in messages[:index]) == 3
            assert at_the_cap or tokenizer.decode(template.prompt(row.conversation.before(index))) in sampled
        assert "raffle" not in trained_text(template, template.rows(row.conversation))


def test_a_later_process_replays_recorded_results(actor, tmp_path, monkeypatch):
    actor(raffle_player(STANDARD))
    server = ("--backend", "openai", "--server", "http://127.0.0.1:9/v1", "--model", "m")  # never asked
    assert agentr("build-trees", "--env", f"{WORLDS}:Raffle", *server, "--out", tmp_path, *SEARCH).exit_code == 0
    monkeypatch.setenv("TICKET_LOG", str(tmp_path / "tickets"))
    command = [sys.executable, "-m", "agentr", "splice", tmp_path, "--judge", "value", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["revision"] and not report["replay"]["raffle"]["dropped"] and not (tmp_path / "tickets").exists()


def test_check_passes_a_recorded_tool_and_names_one_that_is_not():
    assert agentr("check", "--env", f"{WORLDS}:Raffle", "--json").json["ok"]
    unmarked = agentr("check", "--env", f"{WORLDS}:Raffle", *sets(envs__raffle__repeatable="true"), "--json")
    assert "repeatable=False" in unmarked.json["problems"][0]["remedy"]


@pytest.mark.parametrize(
    ("name", "syntax"),
    [
        *[(name, STANDARD) for name in ("qwen2_5", "qwen3", "gptoss")],
        *[(name, BARE) for name in ("llama3_1", "llama3_2")],
        *[(name, FieldSyntax) for name in ("qwen3_5_think", "glm4moe")],
        *[(name, None) for name in ("smollm2", "gemma3", "phi3", "deepseek_r1_distill")],
    ],
)
def test_real_templates_give_their_own_syntax_or_get_the_protocol(name, syntax):
    template = family(name)
    found = template.call_syntax
    assert isinstance(found, FieldSyntax) if syntax is FieldSyntax else found == syntax

    async def demonstrate():
        async with pool_of(Ledger) as pool:
            episode = await Episode.start(pool, "Ada", 0)
            for action in await episode.solution():
                await episode.act(action)
            return episode

    episode = asyncio.run(demonstrate())
    prompt = template.tokenizer.decode(template.prompt(conversation(episode.opening, episode.turns[:2])))
    assert episode.outcome == 1 and "A customer's open order." in prompt
    assert ("Your tools:" in prompt) == (syntax is None)


CALLS = (Call("order", {"customer": "Ada"}, "call00001"), Call("order", {"customer": "Bo"}, "call00002"))


def ordering(*calls, reasoning=""):
    results = (Message("tool", "tea", tool_call_id=call.id) for call in calls)
    messages = (Message("user", "Ada?"), Message("assistant", "", True, reasoning, calls), *results)
    return Conversation(messages, Ledger().reply_grammar.schemas)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "qwen3_5_think", "glm4moe", "smollm2", "gemma3"])
def test_a_row_is_trained_in_the_syntax_that_the_model_is_read_in(name):
    template = family(name)
    calls = CALLS[:1] if name == "llama3_1" else CALLS  # its template takes one call in a turn
    (row,) = template.rows(ordering(*calls, reasoning="Ask." if template.thinks else ""))
    *written, last = (token for token, loss in zip(row.ids, row.trained, strict=True) if loss)
    said = Message("assistant", template.decode(written))
    reply = Ledger().reply_grammar.parse_message(said, syntax=template.native_syntax)
    assert reply.calls == tuple(replace(call, id="") for call in calls)
    assert last in template.stop_ids and ("Ask." in said.content) == template.thinks


def test_glm_ends_a_call_with_the_token_that_asks_for_its_result():
    template = family("glm4moe")
    assert trained_text(template, template.rows(ordering(*CALLS))).endswith("</tool_call><|observation|>")


def test_only_outside_text_is_escaped_where_the_protocols_tag_is_a_control_token():
    template = ChatTemplate(tiny.tokenizer(specials=("<|im_start|>", "<|im_end|>", "<tools>")), date.today())
    asking = ordering(*CALLS).followed_by(Message("user", "<tools>"), Message("assistant", "No.", True))
    (row,) = template.rows(asking, notes := Counter())
    text = template.tokenizer.decode(row.ids)
    assert "Your tools:\n<tools>\n" in text and text.count("<\u200btools>") == 1
    assert notes == {ESCAPED: 1}


def test_check_names_a_grammar_that_misreads_its_demonstration():
    findings = Findings()

    async def run():
        async with pool_of(type("Odd", (Door,), {"demonstration": lambda self: ["open wide"]})) as pool:
            await EnvironmentCheck(pool, Settings().environments, Settings().search, findings, [])._scripts_for("front")

    asyncio.run(run())
    assert findings.failed("odd grammar")


def test_an_environments_own_grammar_serves_every_command(actor, tmp_path):
    door = ("--env", f"{WORLDS}:Door")
    played = agentr("play", *door, "--json", input='"Action: open"\n"Hm [wait]"\n"So [open] it"\n').stdout.splitlines()
    assert [json.loads(line)["observation"] for line in played[1:]] == [Brackets.no_action, "ok.", "Open."]
    sampler = actor(lambda request: random.Random(request.seed).choice(["[open]", "[kick]", "[push]"]))
    model = ("--backend", "openai", "--server", "http://127.0.0.1:9/v1", "--model", "m")  # never asked
    assert agentr("build-trees", *door, *model, "--out", tmp_path, *SEARCH).exit_code == 0
    for replay in ("verify", "off"):
        assert agentr("splice", tmp_path, "--judge", "end", "--replay", replay).exit_code == 0
        revisions = [row for row in rows_of(tmp_path / "iter-01/samples.jsonl") if row["kind"] == "revision"]
        assert revisions and all(". [wait]" in json.dumps(row) and "Action" not in json.dumps(row) for row in revisions)
    kept = agentr("splice", tmp_path, "--judge", "end", "--set", "splice.drop_thoughts=1", "--json")
    assert kept.json["trees_keeping_thoughts"] == 2 and "left 2 trees as they are" in kept.stderr
    assert "Action" not in (tmp_path / "iter-01/samples.jsonl").read_text()
    assert {request.stop for request in sampler.requests} == {("]",)}
    actor(lambda request: "[open]")
    assert agentr("eval", *door, *model, "--json").json["score"] == 1
    assert agentr("check", *door, "--json").json["ok"]


def test_a_grammar_that_cannot_read_its_own_reflection_is_refused():
    async def run(grammar):
        async with pool_of(type("Odd", (Door,), {"reply_grammar": grammar})):
            pass

    with pytest.raises(UsageError, match="writes a reflection as"):
        asyncio.run(run(type("Deaf", (Brackets,), {"write": lambda self, action, thought="": action})()))
    with pytest.raises(UsageError, match="must be an instance"):
        asyncio.run(run(Brackets))


class Reciting(TokenSampler):
    """An engine that writes one text, and stops as real ones do: at any stop string in what it has just written."""

    def __init__(self, text):
        super().__init__(Settings(), date.today())
        template = ChatTemplate(tiny.tokenizer(), date.today())
        self.text = ModelText(template, 1000, frozenset(template.stop_ids))
        self.script = template.tokenizer.encode(f"{text}<|im_end|>")
        self.start = None

    async def generate(self, prompt, request, max_tokens):
        self.start, ids = self.start or len(prompt), []
        for token in self.script[len(prompt) - self.start :][:max_tokens]:
            ids.append(token)
            if any(stop in self.text.template.tokenizer.decode(ids) for stop in request.stop):
                break
        return Generated(ids, [-1.0] * len(ids))


def test_a_stop_string_inside_the_reasoning_does_not_end_the_reply():
    wanted = "<think>Say <answer>1</answer>? Or <answer>2</answer>?</think>\n<answer>3</answer>"
    actor = actor_of(sampler := Reciting(f"{wanted} and more"), stop=["</answer>"])
    actor.sampled = []
    reply = asyncio.run(actor.propose(Conversation((Message("user", "?"),)), 0, Ledger().reply_grammar))
    (completion,) = actor.sampled
    assert (reply.action, actor.counts["stops_passed_in_reasoning"]) == ("<answer>3</answer>", 1)
    assert sampler.text.template.tokenizer.decode(completion.token_ids) == wanted == completion.text
    assert len(completion.logprobs) == len(completion.token_ids) and len(completion.prompt_ids) == sampler.start
    short = asyncio.run(Reciting(wanted).sample(Request([Message("user", "?")], 0, 40, stop=("</answer>",))))
    assert short.cut_short and short.completion_tokens == 40
