"""The papers' rewards. Each gives a reward for a search turn, and one for the turn that ends the episode.

They serve RL alone.

- `agent-r1` (arXiv 2511.14460). A search turn earns 0. The last turn earns exact match if the answer is well formed,
  and there are calls, all well formed. Otherwise -0.5 for each of the two that fails.
- `mt-grpo` (arXiv 2505.11821, v1). A search turn earns 0.2 * tool execution + 0.5 if the answer is retrieved. The last
  turn earns 0.5 if the answer contains an accepted one, + 1 if it equals one in lower case, + up to 0.2 for layout and
  0.2 for tags.
- `mt-ppo` (the same, v2). A search turn earns 0.3 if this result holds the answer; + 0.1 if well formed, else - 0.2; -
  0.1 * searches so far. The last turn earns 1 if right, 0.2 if wrong, -1 if any turn was badly formed.
- `exact-match`. A search turn earns 0. The last turn earns exact match.

They differ from the papers in three ways. MT-GRPO allows one search; with more, each earns the change in the sum above.
Its tags are `<reasoning>` and `<tool>`, where these are `<think>` and the protocol's. And the papers look for the
answer as a substring, which finds "no" in "known".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from agentr.chat.replies import answer_start
from agentr.envs.builtin.qa.metrics import exact_match


class Form(NamedTuple):
    """How well one reply is written. The two scores lie between 0 and 1."""

    right: bool
    layout: float
    tags: float


class SearchCall(NamedTuple):
    ok: bool
    retrieved: bool  # its result held the answer


@dataclass
class Progress:
    accepted: Sequence[str]
    searches: list[SearchCall] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)  # one for each turn
    answer: str | None = None
    answer_form: bool = False  # the answer came in a well-formed reply

    @property
    def exact_match(self) -> float:
        return 0.0 if self.answer is None else exact_match(self.answer, self.accepted)


def form_of(reply: str, tag: str | None, *, reasoning: bool) -> Form:
    """`tag` encloses the reply's action, and is None if it has none. With `reasoning`, a think block is due first."""
    reply = reply.strip()
    thought, rest = "", reply
    if reply.startswith("<think>"):  # a `</think>` alone closes no block
        start = answer_start(reply) or len(reply)
        thought, rest = reply[:start], reply[start:].strip()
    if tag and f"<{tag}>" not in rest:  # the model's own syntax has no tags to get wrong
        rest = f"<{tag}>{rest}</{tag}>"
    used = [(tag, rest)] if tag else []
    if reasoning and thought.endswith("</think>"):
        used.append(("think", thought + rest))
    present = len(used) / (1 + reasoning)
    starts = bool(tag) and rest.startswith(f"<{tag}>")
    if reasoning:
        starts = thought.startswith("<think>")
    ends = bool(tag) and rest.endswith(f"</{tag}>")
    counts = [text.count(mark) for name, text in used for mark in (f"<{name}>", f"</{name}>")]
    tags = fmean(1 - abs(count - 1) for count in counts) if counts else 0.0
    return Form(present == 1 and tags == 1, 0.4 * present + 0.2 * (bool(used) + starts + ends), tags)


def tool_execution(searches: Sequence[SearchCall]) -> float:
    return fmean(search.ok for search in searches) if searches else 0.0


def _agent_r1_outcome(progress: Progress) -> float:
    calls = list(zip(progress.searches, progress.forms, strict=False))
    calls_form = bool(progress.searches) and all(search.ok and form.right for search, form in calls)
    form = (progress.answer_form + calls_form) / 2
    return progress.exact_match if form == 1 else form - 1


def _mt_grpo_turn(progress: Progress) -> float:
    """The paper has one search. With more, each earns the change in the paper's sum, so the total stays in range."""

    def earned(searches: Sequence[SearchCall]) -> float:
        return 0.2 * tool_execution(searches) + 0.5 * any(search.retrieved for search in searches)

    return earned(progress.searches) - earned(progress.searches[:-1])


def _mt_grpo_outcome(progress: Progress) -> float:
    answer, accepted = (progress.answer or "").lower().strip(), [gold.lower() for gold in progress.accepted]
    layout, tags = fmean(form.layout for form in progress.forms), fmean(form.tags for form in progress.forms)
    return 0.5 * any(gold in answer for gold in accepted) + (answer in accepted) + 0.2 * layout + 0.2 * max(0.0, tags)


def _mt_ppo_turn(progress: Progress) -> float:
    search = progress.searches[-1]
    right = search.ok and progress.forms[-1].right
    form = 0.1 if right else -0.2
    return 0.3 * search.retrieved + form - 0.1 * len(progress.searches)


def _mt_ppo_outcome(progress: Progress) -> float:
    if not (progress.answer_form and all(s.ok for s in progress.searches) and all(f.right for f in progress.forms)):
        return -1.0
    return 1.0 if progress.exact_match else 0.2


class RewardScheme(NamedTuple):
    turn: Callable[[Progress], float]
    outcome: Callable[[Progress], float]


REWARDS = {
    "agent-r1": RewardScheme(lambda progress: 0.0, _agent_r1_outcome),
    "mt-grpo": RewardScheme(_mt_grpo_turn, _mt_grpo_outcome),
    "mt-ppo": RewardScheme(_mt_ppo_turn, _mt_ppo_outcome),
    "exact-match": RewardScheme(lambda progress: 0.0, lambda progress: progress.exact_match),
}
