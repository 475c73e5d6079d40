"""Judges: each gives a verdict on one step of a tree."""

import asyncio
from collections import defaultdict
from typing import Protocol

from agentr.chat.turns import conversation
from agentr.chat.verdicts import Verdict, judge_request, parse_verdict
from agentr.config import Splice
from agentr.files import sanitize
from agentr.rollout import Actor
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed

NO_OPINION = Verdict("uncertain")
REFUSED = Verdict("bad", "It was refused.")
OVERFLOWED = Verdict("unparsed", "The request does not fit the context.")


class Judge(Protocol):
    async def verdict(self, node: Node) -> Verdict: ...


class EndJudge:
    """Finds no error, so every cut falls on the last step: the paper's Direct-Revision."""

    async def verdict(self, node: Node) -> Verdict:
        return NO_OPINION


class RefusalJudge:
    """Blames only a step that visibly failed."""

    async def verdict(self, node: Node) -> Verdict:
        return NO_OPINION if node.turn.valid else REFUSED


class ActorJudge:
    """Asks a model, once for each step. It sees its own conversation through that step, and one question.

    `verdicts` starts with those stored, and gains the new ones.
    """

    def __init__(self, actor: Actor, tree: Tree, settings: Splice, verdicts: dict[int, Verdict]) -> None:
        self._actor = actor
        self._tree = tree
        self._settings = settings
        self._verdicts = verdicts
        self._asking: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def verdict(self, node: Node) -> Verdict:
        async with self._asking[node.id]:
            if node.id not in self._verdicts:
                self._verdicts[node.id] = await self._ask(node)
        return self._verdicts[node.id]

    async def _ask(self, node: Node) -> Verdict:
        request = judge_request(conversation(self._tree.opening, node.turns()))
        seed = derive_seed(self._tree.seed, "verdict", node.id)
        answer = await self._actor.complete(
            request, seed, self._settings.judge_max_tokens, temperature=None, may_call=False
        )
        if answer is None:
            return OVERFLOWED
        return parse_verdict(sanitize(answer.text), cut_short=answer.cut_short)
