"""The three judges, and the first error that they find on a path.

The cut falls on the first step after the fork that a judge blames:

- `actor` blames a step that the current actor calls bad. It sees its own conversation through that step, plus one
  question. Each node is asked about once, and the verdict is stored.
- `value` blames a step that was refused; or whose value lies `splice.margin` below its best sibling's, each having
  `splice.min_visits` or ending the episode; or that strays, since no best path of the tree takes such an action, gets
  such a result or repeats it so often.

Where none is found, the cut falls back on the last step, and the row says so in `cut_found`. `splice.fallback` can ask
the tree's values first (counted in `cuts_by_value`), or drop the pair. A cut never falls on a reflection. Nothing can
follow a step that ended the episode, so unless replay is `off`, such a cut moves back to the latest step that `value`
blames. If there is none, the pair gives no revision. With `splice.max_errors`, a cut may also keep the errors that
directly follow the first.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from agentr.chat.turns import conversation
from agentr.chat.verdicts import Verdict, judge_request, parse_verdict
from agentr.config import Splice
from agentr.files import sanitize
from agentr.revise.evidence import Evidence
from agentr.rollout import Actor
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed

NO_OPINION = Verdict("uncertain")

OVERFLOWED = Verdict("unparsed", "The request does not fit the context.")


class Judge(Protocol):
    async def verdict(self, node: Node) -> Verdict: ...


class EndJudge:
    """Finds no error, so every cut falls on the last step: the paper's Direct-Revision."""

    async def verdict(self, node: Node) -> Verdict:
        return NO_OPINION


class ValueJudge:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    async def verdict(self, node: Node) -> Verdict:
        return self._evidence.against(node) or NO_OPINION


class ActorJudge:
    """Asks the actor, once for each node. `verdicts` starts with those stored, and gains the new ones."""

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
            request, seed, self._settings.judge_max_tokens, temperature=0.0, may_call=False
        )
        if answer is None:
            return OVERFLOWED
        return parse_verdict(sanitize(answer.text), cut_short=answer.cut_short)


async def first_error(judge: Judge, steps: Sequence[Node]) -> tuple[Node, Verdict] | None:
    for node in steps:
        if (verdict := await judge.verdict(node)).label == "bad":
            return node, verdict
    return None
