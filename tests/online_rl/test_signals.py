import math
from datetime import date

import pytest
from peft import LoraConfig, get_peft_model

from agentr.chat.messages import Conversation, Message
from agentr.chat.template import ChatTemplate
from agentr.config import Train
from agentr.online_rl.credit.algorithms import TurnRewards
from agentr.online_rl.rollouts import Rollout
from agentr.online_rl.signals import probe_reasoning
from agentr.samplers.base import Completion
from agentr.training.examples import Example, tokens_of
from agentr.training.objectives import Sft
from agentr.training.trainer import Trainer
from agentr.trajectory import Trajectory
from agentr.types import Task
from tests import tiny

TEMPLATE = ChatTemplate(tiny.tokenizer(), date(2025, 1, 1))
WORDS = ("key", "note", "unlock")


def probe_after_learning(reply_to):
    """Teach a tiny model these replies, then probe it with them."""
    lora = LoraConfig(r=8, target_modules="all-linear")
    trainer = Trainer(get_peft_model(tiny.model(initializer_range=0.5), lora), Train(gradient_checkpointing=False))
    examples, groups = [], []
    for word in WORDS:
        asked, reply = Message("user", word), reply_to(word)
        row = Conversation((asked, Message("assistant", reply, True)))
        examples.append(Example(tuple(map(tokens_of, TEMPLATE.rows(row)))))
        sample = Completion(reply, prompt_ids=TEMPLATE.prompt(row.before(1)))
        groups.append(
            [Rollout(Trajectory(Task("doors", word), 0, row.before(1), (), 0.0), [sample], TurnRewards([0.0], [1]))]
        )
    for _ in range(80):
        trainer.backward(examples, Sft())
        trainer.update(1e-2)
    return probe_reasoning(trainer, TEMPLATE, groups)


@pytest.mark.parametrize("form", ["Thought: {}\nAction: take", "<think>{}</think>take"])
def test_reasoning_about_the_input_is_told_from_a_stock_phrase(form):
    attentive = probe_after_learning(form.format)
    assert attentive["input_retrieval"] == 1 and attentive["input_dependence"] > 0.9 * math.log(3)
    stock = probe_after_learning(lambda word: form.format("search"))
    assert stock["input_retrieval"] == pytest.approx(1 / 3) and abs(stock["input_dependence"]) < 0.05


def test_replies_without_reasoning_are_not_probed():
    assert probe_after_learning("Action: {}".format) == {}
