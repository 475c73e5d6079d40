import asyncio
import random
from collections import Counter
from datetime import date

import pytest
import torch

from agentr.chat.messages import Message
from agentr.config import Engine, load_settings
from agentr.cpu import prepare_sampling
from agentr.errors import BackendError, ContextOverflow, UsageError
from agentr.model.probe import enable_tree_attention
from agentr.samplers.base import Request
from agentr.samplers.local.drawing import Job, draw_tokens
from agentr.samplers.local.plain_engine import PlainEngine
from agentr.samplers.local.sampler import TransformersSampler
from agentr.samplers.local.tree_engine import TreeEngine
from tests import tiny


def job(prompt, tokens=6, temperature=0.0, seed=0, top_p=1.0, top_k=0):
    return Job(list(prompt), tokens, (temperature, top_p, top_k), seed, lambda ids: False)


def finish(engine, jobs, joining=100):
    """`joining` jobs enter at each step, so that they meet others half-way."""
    jobs = list(jobs)
    for start in range(0, len(jobs), joining):
        engine.waiting.extend(jobs[start : start + joining])
        engine.step()
    while engine.busy:
        engine.step()
    return jobs


def with_kernels(model, cache_bytes=1e7, **engine):
    attention = prepare_sampling(model.requires_grad_(False), Engine(**engine))
    assert attention is not None
    return TreeEngine(model, cache_bytes, attention)


def engine_for(kind, cache_bytes=1e7, **changes):
    return with_kernels(tiny.model(kind, **changes), cache_bytes)


def branching_prompts(count, seed=0):
    rng, prompts = random.Random(seed), [[7]]
    for _ in range(count):
        stem = rng.choice(prompts)
        prompts.append(stem[: rng.randint(1, len(stem))] + rng.choices(range(400), k=rng.randrange(25)))
    return prompts


def assert_plain(kind, jobs):
    model = tiny.model(kind)
    for done in jobs:
        with torch.no_grad():
            logits = model(torch.tensor([done.prompt + done.ids])).logits[0, len(done.prompt) - 1 : -1]
        expected = (logits / (done.style[0] or 1)).log_softmax(-1)
        assert done.style[0] or done.ids == logits.argmax(-1).tolist()
        assert len(done.ids) == done.max_tokens
        assert done.logprobs == pytest.approx(expected[range(len(done.ids)), done.ids].tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_output_and_logprobs_equal_the_plain_models(kind):
    prompts = [*branching_prompts(14), [7, *random.Random(1).choices(range(400), k=900)]]
    jobs = [job(prompt, temperature=t, seed=i) for i, prompt in enumerate(prompts) for t in (0.0, 0.6)]
    assert_plain(kind, finish(engine_for(kind), jobs, joining=5))


@pytest.mark.parametrize("kind", tiny.MISFITS)
def test_other_architectures_fall_back_to_plain_batches(kind, caplog):
    model = tiny.model(kind).requires_grad_(False)
    assert prepare_sampling(model, Engine()) is None and "plain layers" not in caplog.text
    assert enable_tree_attention(model)
    jobs = [job(prompt, temperature=i % 2, seed=i) for i, prompt in enumerate(branching_prompts(6))]
    assert_plain(kind, finish(PlainEngine(model), jobs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close_to_the_plain_model(dtype):
    model = tiny.model(initializer_range=0.05).to(dtype)
    prompts = [*branching_prompts(6), list(range(300))]
    plain = tiny.model(initializer_range=0.05)
    for done in finish(with_kernels(model), [job(prompt, temperature=1.0) for prompt in prompts]):
        expected = plain(torch.tensor([done.prompt + done.ids])).logits[0, len(done.prompt) - 1 : -1].log_softmax(-1)
        assert done.logprobs == pytest.approx(expected[range(6), done.ids].tolist(), abs=0.03)


def test_every_uniform_number_selects_the_token_whose_range_holds_it():
    torch.manual_seed(0)
    logits = torch.randn(1, 1000).mul(3).masked_fill(torch.rand(1000) < 0.5, -torch.inf)
    jobs = [job([0], temperature=1.0, seed=seed) for seed in range(2000)]
    jobs[0].uniform, jobs[1].uniform = 0.0, 1 - 2**-24
    ends = logits[0].double().softmax(-1).cumsum(-1)
    for each, draw in draw_tokens(logits, [(0, each) for each in jobs]).items():
        assert draw.low <= each.uniform < draw.high == pytest.approx(ends[draw.token].item(), abs=1e-6)
        assert draw.logprob == pytest.approx(logits[0].log_softmax(-1)[draw.token].item(), abs=1e-4)


def test_a_model_whose_branches_leak_is_caught():
    model = tiny.model()
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output + output.roll(1, dims=1))
    assert "leaks" in enable_tree_attention(model)


def test_a_request_depends_on_its_seed_alone():
    def jobs():
        return [job([1, 2, 3], temperature=0.3, seed=seed) for seed in range(24)]

    together = [done.ids for done in finish(engine_for("llama"), jobs())]
    assert together == [done.ids for done in finish(engine_for("llama"), jobs(), joining=1)]
    assert together == [done.ids for done in finish(PlainEngine(tiny.model()), jobs())]
    assert len(set(map(tuple, together))) > 12


@pytest.mark.parametrize("temperature", [0.0, 0.02, 0.3])
@pytest.mark.parametrize("cache_tokens", [200, 10_000])
def test_drafts_save_passes_and_change_no_token(temperature, cache_tokens):
    def play(drafting):
        engine, passes = engine_for("llama", cache_bytes=256 * cache_tokens), []
        engine.drafting = drafting
        forward = engine._forward
        engine._forward = lambda work, tips: passes.extend(work) or forward(work, tips)  # once for each request
        prompts = branching_prompts(12) * 2
        jobs = finish(engine, [job(each, 40, temperature, seed) for seed, each in enumerate(prompts)], joining=5)
        assert engine.cache.pinned == 0
        return jobs, len(passes)

    (drafted, fewer), (plain, passes) = play(True), play(False)
    assert [each.ids for each in drafted] == [each.ids for each in plain]
    assert_plain("llama", drafted)
    assert fewer < passes or temperature


def test_a_prefix_is_computed_once():
    engine, prompt = engine_for("llama"), list(range(100))
    engine.drafting = False
    before = engine.computed_tokens
    first, *_ = finish(engine, [job(prompt, seed=seed) for seed in range(8)])
    assert engine.computed_tokens - before == 100 + 5
    finish(engine, [job(prompt), job([*prompt, *first.ids, 9, 9], tokens=1)])
    assert engine.computed_tokens - before == 100 + 5 + 3


def test_the_cache_keeps_to_its_bound_and_stays_right():
    engine = engine_for("llama", cache_bytes=256 * 110)
    assert_plain("llama", finish(engine, [job(prompt) for prompt in branching_prompts(40)], joining=7))
    assert engine.computed_tokens > 3 * engine.cache.capacity
    assert sum(table.nbytes for table in engine.cache.tables) <= 256 * 110 and engine.cache.pinned == 0
    with pytest.raises(BackendError, match="cache_gb"):
        finish(engine, [job(range(200))])


@pytest.mark.parametrize(
    ("top_p", "top_k", "expected"),
    [(1.0, 0, [0.5, 0.3, 0.2, 0]), (0.7, 0, [0.625, 0.375, 0, 0]), (1.0, 2, [0.625, 0.375, 0, 0])],
)
def test_draws_follow_the_distribution(top_p, top_k, expected):
    jobs = [job([0], temperature=1.0, seed=seed, top_p=top_p, top_k=top_k) for seed in range(4000)]
    draws = draw_tokens(torch.tensor([[0.2, 0.0, 0.5, 0.3]]).log(), [(0, each) for each in jobs])
    shares = Counter(draw.token for draw in draws.values())
    assert [shares[token] / 4000 for token in (2, 3, 0, 1)] == pytest.approx(expected, abs=0.025)
    assert all(draw.low <= each.uniform < draw.high for each, draw in draws.items())


def sample(model, *requests, adapter=None, **settings):
    async def run():
        sampler = TransformersSampler(load_settings(overrides={"model": model, **settings}), date(2026, 1, 1))
        await sampler.use(adapter)
        try:
            return await asyncio.gather(*map(sampler.sample, requests), return_exceptions=True)
        finally:
            await sampler.close()

    return asyncio.run(run())


def ask(text="Hello", **fields):
    return Request([Message("user", text)], **{"seed": 0, "max_tokens": 12, "logprobs": True} | fields)


def test_episodes_that_outgrow_the_cache_do_not_evict_each_other(tiny_model):
    def computed(cache_tokens):
        given = {"model": tiny_model, "engine.cache_gb": 256 * cache_tokens / 2**30, "engine.dtype": "float32"}
        sampler = TransformersSampler(load_settings(overrides=given), date(2026, 1, 1))

        async def play(number):
            rng, prompt = random.Random(number), []
            for turn in range(6):
                prompt = prompt + rng.choices(range(200), k=5 if turn else 40)
                prompt += (await sampler.generate(prompt, ask(), 3)).ids

        async def run():
            await asyncio.gather(*map(play, range(40)))
            tokens = sampler.engine.computed_tokens
            await sampler.close()
            return tokens

        return asyncio.run(run())

    assert computed(10_000) < computed(1_200) < 2 * computed(10_000)  # oldest first: 4.5 times


def test_a_stop_string_stays_in_the_text_and_no_token_is_appended(tiny_model):
    (free,) = sample(tiny_model, ask(max_tokens=40))
    stop = next(character for character in free.text[3:] if character.isascii() and character.isalpha())
    (stopped,) = sample(tiny_model, ask(max_tokens=40, stop=(stop,)))
    assert stopped.text == free.text[: free.text.index(stop) + 1] and not stopped.cut_short
    assert stopped.token_ids == free.token_ids[: len(stopped.token_ids)] != free.token_ids
    assert len(stopped.token_ids) == len(stopped.logprobs)


def test_one_prompt_that_overflows_leaves_the_others_alone(tiny_model):
    (empty,) = sample(tiny_model, ask(""))
    exact = ask("~" * (512 - empty.prompt_tokens))
    results = sample(tiny_model, ask("~" * 2000), exact, *[ask()] * 7, sampling={"context": 512})
    assert [isinstance(result, ContextOverflow) for result in results] == [True, True] + [False] * 7
    assert "512 tokens" in str(results[1])


def test_an_adapter_whose_names_do_not_fit_is_refused(tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora).save_pretrained(tmp_path)
    assert sample(tiny_model, ask(), adapter=tmp_path)[0].logprobs != sample(tiny_model, ask())[0].logprobs
    weights = tmp_path / "adapter_model.safetensors"
    save_file({k.replace("layers", "blocks"): v.clone() for k, v in load_file(weights).items()}, weights)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        (result,) = sample(tiny_model, ask(), adapter=tmp_path)
    assert isinstance(result, UsageError) and "does not fit" in str(result)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_packed_layers_give_the_plain_output_and_are_undone_if_they_do_not(monkeypatch):
    from agentr.cpu import packed  # a test without numba imports this file

    ids = torch.arange(3, 40)[None]
    plain, done, undone = (tiny.model("llama", tie_word_embeddings=True).requires_grad_(False) for _ in range(3))
    packed.pack_weights(done)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in done.modules())
    assert torch.allclose(done(ids).logits, plain(ids).logits, atol=1e-4)
    right = packed.PackedLinear.forward
    monkeypatch.setattr(packed.PackedLinear, "forward", lambda self, inputs: right(self, inputs) * 2)
    packed.pack_weights(undone)
    assert torch.equal(undone(ids).logits, plain(ids).logits)
