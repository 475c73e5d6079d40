"""RL on tool calls in the model's own syntax, with a tiny real model."""

from agentr import ToolEnv
from agentr.envs.tools import Tool
from agentr.envs.tools.grammar import answer_action
from tests import tiny
from tests.envs.tool_worlds import QWEN_STYLE
from tests.support import agentr, rows_of, sets


def take() -> str:
    """Take."""
    return "key"


def search() -> str:
    """Search."""
    return "note"


class Shelf(ToolEnv):
    """Half of its demonstrations call the tool that pays."""

    instructions = "Go."
    blocking = False
    format_demonstrations = True
    tools = (Tool(take), Tool(search))
    max_turns = 2

    def tasks(self, split):
        return [f"{split}{number}" for number in range(4)]

    def reset(self, task, seed):
        self.task, self.called = task, None
        return "key"

    def on_call(self, call):
        self.called = call.ok and call.name
        return 0

    def on_answer(self, answer):
        return float(self.called == "take")

    def demonstration(self):
        return [self.tools[int(self.task[-1]) % 2].action(), answer_action("key")]


def test_reward_rises_on_native_calls_and_the_trainer_agrees_with_the_sampler(tmp_path):
    model, tokenizer = tmp_path / "model", tiny.tokenizer(QWEN_STYLE)
    tokenizer.add_tokens(
        ['<tool_call>\n{"name": "', "take", "search", '", "arguments": {}}\n</tool_call>']
    )  # short calls
    tokenizer.save_pretrained(model)
    tiny.model(vocab_size=len(tokenizer), initializer_range=0.5, hidden_size=48).save_pretrained(model)
    given = sets(warm_start__demonstrations=4, warm_start__epochs=60, warm_start__batch_rows=4, eval__temperature=1)
    given += sets(train__learning_rate=1e-2, rl__learning_rate=2e-3, rl__groups=2, rl__validate_every=0)
    given += sets(sampling__tools="native", sampling__max_tokens=8, engine__dtype="float32", engine__cache_gb=0.02)
    given += sets(eval__recovery="false", eval__from_failure="false")
    place = ("--env", "tests.online_rl.test_rl_tools:Shelf", "--model", model, "--out", tmp_path / "run")
    result = agentr("rl", *place, "--steps", 6, *given)
    assert result.exit_code == 0 and "are native" in result.stderr, result.stderr
    steps = [line for line in rows_of(tmp_path / "run/metrics.jsonl") if line["stage"] == "rl"]
    assert steps[0]["outcome"] < 0.7 and steps[-1]["outcome"] > 0.8, [step["outcome"] for step in steps]
    assert max(step["logprob_gap"] for step in steps) < 1e-3
    # Every sampled id is trained, and no id of a tool's result.
    assert all(s["trained_tokens"] == round(s["reply_tokens"] * s["turns"] * s["rollouts"]) for s in steps)
