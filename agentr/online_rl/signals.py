"""What a step's rollouts say about the policy's health."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from agentr.chat.template import ChatTemplate
from agentr.evaluation.measures import mean_or_none, means_by_name
from agentr.online_rl.credit.collapse import input_dependence, repeated_share
from agentr.online_rl.credit.groups import spread
from agentr.online_rl.rollouts import Group
from agentr.training.examples import Tokens
from agentr.training.trainer import Trainer
from agentr.types import Ending

_REASONING = re.compile(r"\s*(<think>|<reasoning>|Thought:|)(.*?)(?:</think>|</reasoning>|\nAction:)", re.DOTALL)
_PROBED_PROMPTS = 8
_PROBED_REPLIES = 8  # of each prompt


def reward_spread(group: Group) -> float:
    return spread([rollout.reward for rollout in group])


def rollout_signals(groups: Sequence[Group]) -> dict[str, Any]:
    """Measure all groups, those that a filter will drop too. The mean surprise of samples estimates the entropy."""
    rollouts = [rollout for group in groups for rollout in group]
    played = [rollout.trajectory for rollout in rollouts]
    samples = [sample for rollout in rollouts for sample in rollout.samples]
    replies = [[tuple(s.token_ids for s in rollout.samples) for rollout in group] for group in groups]
    return {
        "reward": fmean(rollout.reward for rollout in rollouts),
        "outcome": fmean(each.outcome or 0.0 for each in played),
        "recovery": mean_or_none(each.outcome or 0.0 for each in played if each.given),
        "out_of_turns": fmean(each.ending is Ending.TURNS for each in played),
        "reward_std": fmean(map(reward_spread, groups)),
        "entropy": -fmean(logprob for sample in samples for logprob in sample.logprobs),
        "repeated_share": repeated_share(replies),
        "reply_tokens": fmean(len(sample.token_ids) for sample in samples),
        "replies_cut_short": sum(sample.cut_short for sample in samples),
        "replies_mended": sum(sample.mended for sample in samples),
        "turns": len(samples) / len(rollouts),
        "rollouts": len(rollouts),
        "measures": means_by_name(each.measures for each in played),
    }


def probe_reasoning(trainer: Trainer, template: ChatTemplate, groups: Sequence[Group]) -> dict[str, float]:
    """Score first-turn reasonings under each other's prompts. Nothing, unless two prompts were reasoned about."""

    def encode(text: str) -> list[int]:
        return list(template.tokenizer.encode(text, add_special_tokens=False))

    found: dict[tuple[int, ...], list[tuple[list[int], list[int]]]] = defaultdict(list)
    for first in (rollout.samples[0] for group in groups for rollout in group):
        sampled = template.tokenizer.decode(first.token_ids) if first.reasoning else first.text
        match = _REASONING.match(sampled)
        if match and match[2].strip():
            found[tuple(first.prompt_ids)].append((encode(match[1]), encode(match[2])))
    prompts = list(found)[:_PROBED_PROMPTS]
    if len(prompts) < 2:
        return {}
    probed = [(index, *reply) for index, prompt in enumerate(prompts) for reply in found[prompt][:_PROBED_REPLIES]]
    rows = [(np.array([*prompt, *tag, *ids], dtype=np.int32), ids) for _, tag, ids in probed for prompt in prompts]
    scored = trainer.score([Tokens(row, np.arange(len(row) - len(ids), len(row))) for row, ids in rows])
    table = np.array([each.logprobs.sum() for each in scored], dtype=np.float64).reshape(len(probed), len(prompts))
    information, retrieval = input_dependence(table, [index for index, _, _ in probed])
    return {"input_dependence": information, "input_retrieval": retrieval}
