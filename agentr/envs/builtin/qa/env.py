"""A question, a search tool, and an answer in tags.

A reply with neither a call nor an answer ends the episode in the wrong format, and so do a call beyond `searches` and
the turn cap. Failed calls count, and the cap is one more than `searches`. Leave it there: a lower one would make a
search the last turn.

Evaluation averages these measures:

- `exact_match`, `f1`: HotpotQA's official ones; the best over MuSiQue's aliases.
- `tool_execution`: the share of calls that ran; 0 with no call. The one retrieval of `naive-rag` counts as a call.
- `answer_retrieved`: whether a result, as shown, held the answer as whole words. It never does for yes or no.

With either baseline, a reply without tags is taken as the answer, so that an untrained model is scored on what it says.
Such a reply does not count as invalid.

The mistakes planted for `recovery` are two searches for other questions' subjects. That needs `searches` of 3 or more.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from agentr.chat.calls import TagSyntax
from agentr.chat.replies import answer_start
from agentr.config import AnyCase, Count, OneOrMore, Section
from agentr.envs.builtin.qa.dataset import load_dataset
from agentr.envs.builtin.qa.generated import is_generated
from agentr.envs.builtin.qa.metrics import f1, holds_answer
from agentr.envs.builtin.qa.plans import plan_queries
from agentr.envs.builtin.qa.questions import Passage
from agentr.envs.builtin.qa.retrieval import RetrievalServer, Retriever
from agentr.envs.builtin.qa.rewards import REWARDS, Progress, SearchCall, form_of, tool_execution
from agentr.envs.tools import Tool, ToolCall, ToolEnv
from agentr.envs.tools.grammar import ToolGrammar, answer_action
from agentr.seeds import rng_for
from agentr.types import Step

Sources = str | Sequence[str]
_PLANTED = 2
_BRIEFLY = "Give the final answer as briefly as you can, in tags: <answer>Lisbon</answer>."
_NOTHING_FOUND = "Nothing found."


class Options(Section):
    data: Annotated[tuple[str, ...], OneOrMore, Field(min_length=1)]
    test: Annotated[tuple[str, ...], OneOrMore]
    url: str | None
    api_key: str | None
    reward: Annotated[Literal["agent-r1", "mt-grpo", "mt-ppo", "exact-match"], AnyCase]
    baseline: Annotated[Literal["naive-rag", "base-tool-call"] | None, AnyCase]
    protocol: Annotated[Literal["auto", "agent-r1", "tags"], AnyCase]
    searches: Annotated[int, Field(ge=1, le=100)]
    passages: Annotated[int, Field(ge=1, le=100)]
    passage_characters: Count
    reasoning: bool
    terse: bool


class MultiHopQA(ToolEnv):
    """Questions and a search tool. However an episode ends, its last turn earns the outcome reward.

    Args:
        data: Each source is `hotpotqa` (CC BY-SA 4.0), `musique` (CC BY 4.0), or a file or Hub dataset in their layout
            or FlashRAG's. `generated:two-hop` and `generated:lookup` need no download.
        test: These sources give the test questions.
        url: A retrieval server like Search-R1's takes `POST /retrieve`. Rows then need only `question` and `answer`.
        api_key: This is that server's key.
        searches: An episode may search this often.
        passages: A search gives this many passages.
        passage_characters: Each is cut at this length.
        reward: RL uses the reward of `agent-r1`, `mt-grpo`, `mt-ppo` or `exact-match`.
        protocol: `auto` uses the model's own tool template if it has one, and otherwise `agent-r1`. `tags` is
            `<search>words</search>`, with no schema in the prompt.
        terse: This shortens the text, for small models.
        reasoning: This asks for `<think>` blocks, as the papers do.
        baseline: `naive-rag` gives one retrieval and no tool, and `base-tool-call` scores an untrained model with the
            tool.
    """

    answer_tags = True
    blocking = False
    slow_start = True  # the download and the index
    credit = "Questions and paragraphs come from envs.qa.data. HotpotQA is under CC BY-SA 4.0, MuSiQue under CC BY 4.0."

    def __init__(
        self,
        data: Sources = "hotpotqa",
        test: Sources = (),
        url: str | None = None,
        api_key: str | None = None,
        reward: str = "agent-r1",
        baseline: str | None = None,
        protocol: str = "auto",
        searches: int = 4,
        passages: int = 3,
        passage_characters: int = 600,
        reasoning: bool = False,
        terse: bool = False,
    ) -> None:
        self.options = options = _checked({name: value for name, value in locals().items() if name != "self"})
        server = RetrievalServer(options.url, options.api_key) if options.url else None
        self._dataset = load_dataset(options.data, options.test)
        self._retriever: Retriever = server or self._dataset.index
        self.format_demonstrations = any(question.guess for question in self._dataset.questions.values())
        if all(map(is_generated, options.data + options.test)):
            self.credit = "The questions and paragraphs are invented by Agent-R."
        self._reward = REWARDS[options.reward]
        self._searches = 0 if options.baseline == "naive-rag" else options.searches
        self._tool = Tool(self.search, repeatable=server is None)
        self.tools = [self._tool] if self._searches else []
        self.model_template = options.protocol == "auto"
        self.max_turns = self._searches + 1
        self.max_result_characters = options.passages * (options.passage_characters + 1000)
        self.instructions = self._instructions()

    @property
    def reply_grammar(self) -> ToolGrammar:
        grammar = super().reply_grammar
        if self.options.protocol == "tags":
            return replace(grammar, syntax=TagSyntax("search", "query"), listed=False)
        return grammar

    def _instructions(self) -> str:
        options, count = self.options, self._searches
        how = " with <search>words</search>" if options.protocol == "tags" else ""
        times = "once" if count == 1 else f"up to {count} times"
        if options.terse and count:
            task = f"Search {times}{how}. Then reply <answer>a few words</answer>."
        elif options.terse:
            task = "Reply <answer>a few words</answer>."
        elif count:
            search = f"Search for the facts that you need{how}, one query a turn, {times}."
            task = f"Answer the question. {search} {_BRIEFLY}"
        else:
            task = f"Answer the question from the passages. {_BRIEFLY}"
        if options.reasoning:
            return f"{task} Begin every reply with your reasoning, in <think></think>."
        return task

    def tasks(self, split: str) -> list[str]:
        return list(self._dataset.splits.get(split, []))

    async def reset(self, task: str, seed: int) -> str:  # type: ignore[override]
        self._question = question = self._dataset.questions[task]
        self._progress = Progress(question.answers)
        if self._searches:
            return f"Question: {question.text}"
        found = await self._find(question.text)
        shown = _shown(found)
        self._progress.searches.append(SearchCall(True, bool(found) and holds_answer(shown, question.answers)))
        return f"{shown}\n\nQuestion: {question.text}"

    async def search(self, query: str) -> str:
        """Search Wikipedia."""
        if not query.strip():
            raise ValueError("the query is empty")
        return _shown(await self._find(query))

    async def _find(self, query: str) -> list[Passage]:
        limit = self.options.passage_characters
        found = await self._retriever.search(query, self.options.passages)
        return [Passage(title, _cut(text, limit)) for title, text in found]

    def on_call(self, call: ToolCall) -> Step:
        progress = self._progress
        self._note_form(self._call_tag(call))
        if len(progress.searches) >= self._searches:
            return self._end("No searches were left, and no answer was given.", valid=False)
        found = call.ok and call.result != _NOTHING_FOUND
        progress.searches.append(SearchCall(call.ok, found and holds_answer(call.result, progress.accepted)))
        observation = call.result
        if len(progress.searches) == self._searches and not self.options.terse:
            observation += "\nNo searches are left: answer now."
        return Step(observation, round(self._reward.turn(progress), 9), False, call.ok)

    def on_answer(self, answer: str) -> Step:
        self._progress.answer, self._progress.answer_form = answer, self._note_form("answer")
        return self._end("Answer received.")

    def on_no_action(self) -> Step:
        self._note_form(None)
        if self.options.baseline and (start := answer_start(self.reply)) is not None:
            self._progress.answer = self.reply[start:]  # an untrained model is scored on its answer, not on its tags
        answered = bool((self._progress.answer or "").strip())
        return self._end("The reply held neither a search nor an answer.", valid=answered)

    def out_of_turns(self) -> float:
        """Reflections never reach `step`, so without this a policy could stall its way past a penalty."""
        self._progress.forms.append(form_of("", None, reasoning=self.options.reasoning))
        return round(self._reward.outcome(self._progress), 9)

    def _call_tag(self, call: ToolCall) -> str | None:
        if not call.name:
            return None
        return "search" if "<search>" in self.reply else "tool_call"

    def _note_form(self, tag: str | None) -> bool:
        form = form_of(self.reply, tag, reasoning=self.options.reasoning)
        self._progress.forms.append(form)
        return form.right

    def _end(self, observation: str, *, valid: bool = True) -> Step:
        return Step(observation, round(self._reward.outcome(self._progress), 9), True, valid)

    def outcome(self) -> float:
        return self._progress.exact_match

    def measures(self) -> dict[str, float]:
        progress = self._progress
        return {
            "tool_execution": tool_execution(progress.searches),
            "answer_retrieved": float(any(search.retrieved for search in progress.searches)),
            "exact_match": progress.exact_match,
            "f1": f1(progress.answer or "", progress.accepted),
        }

    async def demonstration(self) -> list[str]:
        question = self._question
        if question.guess:
            queries, answer = [question.guess[0]][: self._searches], question.guess[1]
        else:
            queries, answer = await plan_queries(question, self._find, self._searches), question.answers[0]
        return [*map(self._searching, queries), self._thinking("I can answer now.") + answer_action(answer)]

    def wrong_actions(self) -> list[str]:
        """Searches for other questions' subjects. None if they would leave no search to recover with."""
        if self._searches <= _PLANTED:
            return []
        ids = self._dataset.splits["train"] or self._dataset.splits["test"]
        drawn = rng_for("qa", self._question.id).sample(ids, min(len(ids), _PLANTED + 1))
        others = [self._dataset.questions[id] for id in drawn if id != self._question.id]
        return [self._searching(other.hops[0].title if other.hops else other.text) for other in others]

    def _searching(self, query: str) -> str:
        return self._thinking(f"I need to look up: {query}") + self._tool.action(query=query)

    def _thinking(self, thought: str) -> str:
        return f"<think>{thought.replace('</think>', '')}</think>" if self.options.reasoning else ""


def _shown(passages: Sequence[Passage]) -> str:
    return "\n".join(f"{title}: {text}" if title else text for title, text in passages) or _NOTHING_FOUND


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    whole_words = text[: limit + 1].rpartition(" ")[0]
    return f"{whole_words or text[:limit]} ..."


def _checked(values: dict[str, Any]) -> Options:
    try:
        return Options(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"bad {problem['loc'][0]}: {problem['msg'][0].lower()}{problem['msg'][1:]}.") from None
