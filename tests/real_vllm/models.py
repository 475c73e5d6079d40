"""The real model cut down to two layers, so that it is quick, with a BOS trap; and adapters for it."""

from datetime import date

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentr.chat.messages import Call, Message
from agentr.chat.template import ChatTemplate
from agentr.chat.turns import Turn, conversation
from agentr.samplers.base import Request
from tests.envs.tool_worlds import QWEN_STYLE, STOCK, Depot
from tests.real_vllm.serve import MODEL

TODAY = date(2026, 1, 1)
QUESTION = [Message("user", "Name a colour, and say where you last saw it.")]


def ask(**changes):
    return Request(**{"messages": QUESTION, "seed": 1, "max_tokens": 8, "temperature": 0.7, "logprobs": True} | changes)


def make_model(folder):
    """Both its template and its tokenizer add a BOS, and its generation_config would spoil sampling."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2)
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, bos_token="<|endoftext|>", add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}" + QWEN_STYLE
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_adapter(model, folder, seed, rank=8):
    torch.manual_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=4 * rank, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return folder


def make_clerk(model, folder):
    """An adapter that has learned one task of the depot by heart: two calls at once, half of the time a wrong one."""
    depot, template = Depot(), ChatTemplate(AutoTokenizer.from_pretrained(model), TODAY)
    question = depot.reset("rope tar", 0)
    opening = depot.reply_grammar.opening(depot.instructions, question)
    rows = []
    for items, answer in ((("rope", "tar"), "7"), (("rope", "net"), "12")):
        calls = tuple(Call("rope_depot", {"item": item}) for item in items)
        turns = [Turn("", "", "", calls=calls, results=tuple(str(STOCK[item]) for item in items)), Turn(answer, "", "")]
        rows += template.rows(conversation(opening, turns, [True, True]))
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=64, target_modules="all-linear")
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], lr=3e-3)
    for _ in range(400):
        loss = 0
        for row in rows:
            ids, trained = torch.tensor(row.ids), torch.tensor(row.trained).nonzero()[:, 0]
            logits = network(ids[None], logits_to_keep=trained - 1).logits[0]
            loss += torch.nn.functional.cross_entropy(logits, ids[trained], reduction="sum")
        if loss < 1.6:  # the choice of the second item alone costs 2 ln 2
            break
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert loss < 1.6
    network.save_pretrained(folder)
    return folder


def misname(folder):
    """Give the weights a prefix that the model does not have."""
    path = folder / "adapter_model.safetensors"
    weights = {name.replace(".layers.", ".language_model.layers."): w.clone() for name, w in load_file(path).items()}
    save_file(weights, path)
    return folder


def gap(model, adapter, completion, temperature=0.7):
    """The mean distance of the engine's log-probabilities from those of transformers, for the same ids."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    turns = [{"role": message.role, "content": message.content} for message in QUESTION]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    assert (prompt.count(tokenizer.bos_token_id), tokenizer.encode(text).count(tokenizer.bos_token_id)) == (1, 2)
    assert completion.prompt_tokens == len(prompt)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter is not None:
        network = PeftModel.from_pretrained(network, adapter)
    ids = list(completion.token_ids)
    with torch.no_grad():
        logits = network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / temperature).log_softmax(-1)[range(len(ids)), ids]
    return (expected - torch.tensor(completion.logprobs)).abs().mean().item()


def assert_sampled_from(model, adapter, completion, *, rather_than):
    right, wrong = gap(model, adapter, completion), gap(model, rather_than, completion)
    print(f"log-probability gap: {right:.3f} to the right weights, {wrong:.3f} to the wrong ones")
    assert right < 0.2 and wrong > 4 * right
