"""The WebShop environment. Its state is a goal and a page; the catalogue is shared.

These are the actions:

- `search[words]` shows up to 50 results, 10 a page. Works on any page. The words cannot hold `[`.
- `click[label]` presses an asin, an option's value or a button on the page, in any letter case.
- `click[Buy Now]` buys the open product and ends the episode.

Any other action returns the same page and is marked as refused. Choosing an option is valid, though it too leaves the
text unchanged. Leaving a product clears its options; its Description, Features and Reviews pages keep them. Evaluation
allows 100 turns.

A demonstration searches for the instruction's words, or for the title if they miss, then buys the goal's product with
its options. `expert()` makes that purchase from any page, by clicks or by a new search, whichever is shorter. The wrong
steps planted to measure recovery search for another kind of product and open one.

The catalogue is loaded once in a process. Products with a repeated or invalid asin are skipped, and counted in a
warning. A file may have 8 GiB, and a catalogue 50 million goals. Goals are WebShop's synthetic ones;
`items_human_ins.json` is not read.

It differs from AgentGym's server in these ways:

- The last page names the purchase and leaves out the score, which would leak into training text.
- A price within a range is drawn from the product's asin, so it and the goal's price cap are the same for every seed
  and process. The original draws them anew at each start.
- Search is BM25 with Lucene's formula and a close copy of its analyser. On 200 queries recorded from the real index,
  the top hit is the same for 200, and the whole first page, in order, for 198
  (`tests/envs/builtin/test_webshop_recorded.py`).
- The debugging queries `<r>`, `<a>`, `<c>` and `<q>` are ordinary searches.

WebShop is by Yao et al. (2022). It and AgentGym are under the MIT licence. The product text was collected from Amazon
listings and has no licence of its own, so check before you publish samples that quote it.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from agentr.envs.builtin.webshop.goals import Goal
from agentr.envs.builtin.webshop.pages import Page, Receipt, Results, StartPage
from agentr.envs.builtin.webshop.plans import choices, detour, purchase, purchase_from
from agentr.envs.builtin.webshop.products import WHERE
from agentr.envs.options import check_split, one_of
from agentr.errors import UsageError
from agentr.types import Step

_ACTION = re.compile(r"(search|click)\[([^\[\n]+)\]")
_TASK = re.compile(r"(?:webshop_)?([0-9]{1,12})")


class WebShop:
    """Search a shop and buy.

    Args:
        data: This folder holds `items_shuffle_1000.json` and `items_ins_v2_1000.json`.
        split: `goal` gives the Agent-R authors' 200 test goals, and `product` holds out whole products.
    """

    blocking = False
    max_turns = 100
    instructions = (
        "You are in an online shop. Buy the product that best fits the instruction. A page's parts are separated "
        "by [SEP]. Your actions:\n"
        "search[words]: search the shop.\n"
        "click[label]: press a product's code, an option's value or a button on the page.\n"
        "Choose the options that the instruction names, then click[Buy Now], which ends the task. "
        "The page does not show what you chose. An invalid action changes nothing.\n"
        "Reply with:\nThought: <your reasoning>\nAction: <one action>"
    )
    credit = (
        "WebShop is by Yao et al. (2022), with the goals and pages of AgentGym's version (both MIT). "
        "Its product text was collected from Amazon listings and has no licence of its own."
    )
    _goal: Goal

    def __init__(self, data: str | Path | None = None, split: str = "goal") -> None:
        self._split_by = one_of("split", split, ("goal", "product"))
        if not (find_spec("Stemmer") and find_spec("rapidfuzz")):
            raise UsageError(
                'WebShop needs the extra `webshop`. In a checkout of Agent-R, run: pip install ".[webshop]" '
                "(or anywhere: pip install PyStemmer rapidfuzz)"
            )
        if not data:
            raise UsageError(f"WebShop needs its product files. {WHERE}")
        from agentr.envs.builtin.webshop.catalogue import load_catalogue  # imports the extra

        self._catalogue = load_catalogue(Path(str(data)))
        self._page: Page = StartPage()

    def tasks(self, split: str) -> list[str]:
        splits = self._catalogue.splits(self._split_by)
        check_split(split, splits)
        return list(map(str, splits[split]))

    def resolve_task(self, task: str) -> str:
        found, count = _TASK.fullmatch(task.strip().lower()), len(self._catalogue.goals)
        if not found or int(found[1]) >= count:
            raise ValueError(f"there is no task {task[:80]!r}. A task is a number from 0 to {count - 1}.")
        return str(int(found[1]))

    def reset(self, task: str, seed: int) -> str:
        self._goal = self._catalogue.goals[int(self.resolve_task(task))]
        self._page = StartPage()
        return self._page.text(self._goal.text)

    def step(self, action: str) -> Step:
        page = self._page_after(action)
        if page is None:  # the shop says nothing about an action that it cannot take
            return Step(self._page.text(self._goal.text), 0.0, False, valid=False)
        self._page = page
        if isinstance(page, Receipt):
            reward = self._catalogue.scorer.reward(self._goal, page.product, page.chosen.values())
            return Step(page.text(self._goal.text), reward, True)
        return Step(page.text(self._goal.text), 0.0, False)

    def demonstration(self) -> list[str]:
        return purchase(self._catalogue, self._goal)

    def expert(self) -> list[str] | None:
        page, goal, reward = self._page, self._goal, self._catalogue.scorer.reward
        if not isinstance(page, Receipt):
            return purchase_from(page, self._catalogue, goal)
        exact = reward(goal, goal.product, choices(goal).values())  # which may be below 1
        return [] if reward(goal, page.product, page.chosen.values()) >= exact else None

    def wrong_actions(self) -> list[str]:
        return detour(self._catalogue, self._goal)

    def _page_after(self, action: str) -> Page | None:
        found = _ACTION.match(action)
        if not found or isinstance(self._page, Receipt):
            return None
        verb, argument = found[1], found[2].lower()
        if verb == "search":
            return Results(self._catalogue.index.search(argument))
        return self._page.click(argument)
