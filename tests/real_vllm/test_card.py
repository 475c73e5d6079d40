"""The command in an exported adapter's card, run as it is written, on a model that reasons and calls a tool."""

import json
from urllib.request import Request, urlopen

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from agentr.chat.messages import Call, Conversation, Message, tool_schema
from agentr.chat.template import ChatTemplate
from agentr.dialects.base import ModelRequest, Rules
from agentr.dialects.openai_chat import read_reply, write_request
from tests.export.runs import card_commands, exported, make_run
from tests.families import models
from tests.real_vllm.models import TODAY
from tests.real_vllm.serve import serving

CALL = Call("count", {"item": "rope"}, "call00001")
EPISODE = Conversation(
    (
        Message("user", "Rope?"),
        Message("assistant", "", True, "Look.", (CALL,)),
        Message("tool", "42", tool_call_id=CALL.id),
        Message("assistant", "42", True, "Found."),
    ),
    (tool_schema("count", "Count.", {"type": "object", "properties": {"item": {"type": "string"}}}),),
)


def run_that_learnt_it(folder):
    """A run whose adapter, of a rank that vLLM does not list, knows the episode by heart. Also the chat template."""
    tokenizer = models.tokenizer_for(models.template_text("qwen3"), "<|im_end|>")
    tokenizer.add_tokens([f"<{slash}{name}>" for name in ("think", "tool_call") for slash in ("", "/")])
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "head_dim": 32, "vocab_size": 512, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("qwen3", eos_token_id=tokenizer.eos_token_id, **sizes)
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    template = ChatTemplate(tokenizer, TODAY)
    network = get_peft_model(model, LoraConfig(r=24, lora_alpha=48, target_modules="all-linear"))
    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], lr=5e-3)
    rows = [(torch.tensor(row.ids), torch.tensor(row.trained).nonzero()[:, 0]) for row in template.rows(EPISODE)]
    for _ in range(500):
        logits = torch.cat([network(ids[None], logits_to_keep=trained - 1).logits[0] for ids, trained in rows])
        losses = torch.nn.functional.cross_entropy(logits, torch.cat([ids[at] for ids, at in rows]), reduction="none")
        if losses.max() < 0.3:
            break
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses.max() < 0.3
    run = make_run(folder / "run", 1, settings={"model": str(folder / "base"), "sampling.context": 1024})
    network.save_pretrained(run.iteration(1).adapter)
    return run, template


def assert_replies_as_trained(url, template):
    for place in (1, 3):
        prompt, trained = EPISODE.before(place), EPISODE.messages[place]
        body = write_request(ModelRequest(prompt, Rules(max_tokens=100))) | {"model": "agent", "temperature": 0}
        request = Request(f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request) as response:
            reply = read_reply(json.load(response))
        said = reply.message
        assert reply.prompt_tokens == len(template.prompt(prompt))
        assert (said.reasoning.strip(), said.content.strip()) == (trained.reasoning, trained.content)
        assert [(call.name, call.arguments) for call in said.tool_calls] == [
            (call.name, call.arguments) for call in trained.tool_calls
        ]


def test_an_agent_receives_what_it_received_in_training(tmp_path):
    run, template = run_that_learnt_it(tmp_path)
    exported(run, tmp_path / "out", "adapter", iterations=(1,))
    ((*program, base), flags) = next((words[:3], words[3:]) for words in card_commands(tmp_path / "out"))
    assert (program, base) == (["vllm", "serve"], "base")  # a card names a local model by its folder alone
    with serving(tmp_path / base, *flags, folder=tmp_path / "out") as url:
        assert_replies_as_trained(url, template)
