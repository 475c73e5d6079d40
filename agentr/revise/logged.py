"""Rows from logged episodes, which no environment can replay and no model judges.

A success is a good row. A failure is spliced only where it shares a true prefix with a success and then parts from it
at one of the agent's own replies. The successes of a task form a prefix tree, so each failure is looked up once.

The prompt, the tools, the calls and every result or user message before the fork must be equal. The revision keeps the
failure through its first failed call after the fork, or else through the reply at which it parted. The two replies at
the fork also make a preference pair.
"""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from agentr.chat.calls import json_or_text, to_json
from agentr.chat.messages import Conversation, Message, PreferencePair
from agentr.chat.replies import answer_start, parse_reply
from agentr.config import Splice
from agentr.importers.conversations import through_last_trained
from agentr.importers.episodes import LoggedEpisode, LoggedStep
from agentr.importers.fields import SkippedRow
from agentr.revise.reflections import SENTENCES
from agentr.revise.samples import Preference, Sample
from agentr.seeds import derive_seed

NO_SUCCESS = "failure of a task that has no success"
NO_PREFIX = "failure that opens unlike every success of its task"
NO_CHOICE = "failure that parts from the successes at a message that the agent did not write"
ITERATION = 1


class Scored(NamedTuple):
    episode: LoggedEpisode
    outcome: float  # from 0 to 1
    good: bool


@dataclass
class _Prefix:
    best: Scored  # of the successes that begin so
    children: dict[Hashable, "_Prefix"] = field(default_factory=dict)


@dataclass
class LoggedRows:
    """What became of each episode: it gave one row, or it is counted under `dropped`."""

    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)  # in the rows that are kept


class LogSplicer:
    """Makes the rows of one task."""

    def __init__(self, env: str, task: str, settings: Splice, seed: int, tally: LoggedRows) -> None:
        self._place = (env, task, 0, ITERATION)
        self._settings = settings
        self._seed = seed
        self._tally = tally
        self._openings: dict[Hashable, _Prefix] = {}
        self._seen: set[str] = set()
        self._kept: Counter[str] = Counter()

    def rows(self, episodes: Sequence[Scored]) -> Iterator[Sample | Preference]:
        successes = sorted((each for each in episodes if each.good), key=lambda each: -each.outcome)
        failures = [each for each in episodes if not each.good]
        self._tally.counts["pairs"] += len(successes) * len(failures)
        for each in (*successes, *failures):
            try:
                yield from self._good(each) if each.good else self._revised(each, bool(successes))
            except SkippedRow as reason:
                self._tally.dropped[str(reason)] += 1

    def _good(self, success: Scored) -> Iterator[Sample]:
        episode, notes = success.episode, Counter[str]()
        row = through_last_trained(_conversation(episode.opening, (), episode.steps), notes)
        yield self._keep(Sample("good", *self._place, row, good_reward=success.outcome), notes)
        self._tally.counts["masked_steps"] += sum(step.failed for step in episode.steps)
        self._tally.counts["masked_episodes"] += any(step.failed for step in episode.steps)
        children = self._openings
        for key in _keys(episode):
            children = children.setdefault(key, _Prefix(success)).children

    def _revised(self, failure: Scored, solved: bool) -> Iterator[Sample | Preference]:
        if not solved:
            raise SkippedRow(NO_SUCCESS)
        fork, success = self._fork(failure.episode)
        if success.outcome - failure.outcome <= self._settings.beta:
            raise SkippedRow("failure whose reward is within splice.beta of the success's")
        bad, good = failure.episode.steps[fork:], success.episode.steps[fork:]
        only_words = not (_action(bad[0].reply) or _action(good[0].reply))
        if only_words and bad[0].answers and _answers(bad[0]) == _answers(good[0]):
            raise SkippedRow("failure that parts from a success only in its wording")
        self._tally.counts["forks"] += 1
        yield from self._preference(failure, success, fork)
        yield self._revision(failure, success, fork)

    def _fork(self, episode: LoggedEpisode) -> tuple[int, Scored]:
        """How many steps it shares with the successes, and the best of those that chose otherwise there."""
        opening, *keys = _keys(episode)
        if opening not in self._openings:
            raise SkippedRow(NO_PREFIX)
        prefix = self._openings[opening]
        for index, key in enumerate(keys):
            if key not in prefix.children:
                if index % 2 or not prefix.children:
                    break
                return index // 2, next(iter(prefix.children.values())).best
            prefix = prefix.children[key]
        raise SkippedRow(NO_CHOICE)

    def _revision(self, failure: Scored, success: Scored, fork: int) -> Sample:
        """The cut is the first failed call after the fork, or else the step at which the two parted."""
        steps = failure.episode.steps
        error = next((index for index in range(fork, len(steps)) if steps[index].failed), None)
        if error is None and self._settings.fallback == "drop":
            raise SkippedRow("failure in which no call failed, and splice.fallback is drop")
        context = steps[: 1 + (fork if error is None else error)]
        if not context[-1].answers:
            raise SkippedRow("failure whose wrong step ended the episode")
        recovery = list(dropwhile(lambda step: not _deserves_loss(step), success.episode.steps[fork:]))
        if not recovery or _choice(recovery[0].reply) == _choice(context[-1].reply):
            raise SkippedRow("failure whose recovery would be empty, or repeat the error")
        if self._kept["revision"] >= self._settings.max_pairs:
            raise SkippedRow("failure of a task that has splice.max_pairs revisions")
        sentences = self._settings.reflections or SENTENCES
        drawn = derive_seed(self._seed, "reflection", self._place, [_choice(step.reply) for step in context])
        recovery[0] = recovery[0]._replace(reply=_reflecting(recovery[0].reply, sentences[drawn % len(sentences)]))
        notes = Counter[str]()
        sample = Sample(
            "revision",
            *self._place,
            through_last_trained(_conversation(failure.episode.opening, context, recovery), notes),
            fork=fork,
            cut=len(context),
            cut_found=error is not None,
            good_reward=success.outcome,
            bad_reward=failure.outcome,
            judge="log",
            replay="off",
        )
        return self._keep(sample, notes)

    def _preference(self, failure: Scored, success: Scored, fork: int) -> Iterator[Preference]:
        better, worse = (each.episode.steps[fork] for each in (success, failure))
        if not _deserves_loss(better) or self._kept["preference"] >= self._settings.max_pairs:
            self._tally.changed["no preference pair: the better reply failed, or its task has enough"] += 1
            return
        prompt = _conversation(success.episode.opening, success.episode.steps[:fork], ())
        chosen, rejected = (
            through_last_trained(prompt.followed_by(step.reply._replace(loss=True)), Counter())
            for step in (better, worse)
        )
        pair = PreferencePair(chosen.before(-1), chosen.messages[-1], rejected.messages[-1])
        preference = Preference(*self._place, pair, fork, success.outcome, failure.outcome)
        if preference.id not in self._seen:
            self._count("preference", preference.id)
            yield preference

    def _keep(self, sample: Sample, notes: Counter[str]) -> Sample:
        if sample.id in self._seen:
            raise SkippedRow("duplicate of another row")
        self._count(sample.kind, sample.id)
        self._tally.changed.update(+notes)
        return sample

    def _count(self, kind: str, id: str) -> None:
        self._seen.add(id)
        self._kept[kind] += 1
        self._tally.counts[kind] += 1


def _deserves_loss(step: LoggedStep) -> bool:
    return step.reply.loss and not step.failed


def _conversation(opening: Conversation, context: Sequence[LoggedStep], trained: Sequence[LoggedStep]) -> Conversation:
    flagged = [*((step, False) for step in context), *((step, _deserves_loss(step)) for step in trained)]
    return opening.followed_by(*(m for step, loss in flagged for m in (step.reply._replace(loss=loss), *step.answers)))


def _keys(episode: LoggedEpisode) -> list[Hashable]:
    """The opening, and then in turn what the agent chose and what it was told."""
    opening = episode.opening
    first = (to_json(opening.tools), *((message.role, message.content) for message in opening.messages))
    return [first, *(key for step in episode.steps for key in (_choice(step.reply), _answers(step)))]


def _action(reply: Message) -> str | None:
    if not reply.tool_calls:
        return None if "Action Input" in reply.content else parse_reply(reply.content).action
    return json.dumps([(call.name, call.arguments) for call in reply.tool_calls], sort_keys=True)


def _choice(reply: Message) -> str:
    """Replies with the same calls or the same action are one choice, whatever thought came with them."""
    return _action(reply) or reply.content.strip()


def _answers(step: LoggedStep) -> Hashable:
    return tuple((answer.role, answer.content) for answer in step.answers)


def _reflecting(reply: Message, thought: str) -> Message:
    """The reflection opens a real reply, since the agent's own loop knows no turn without an action."""
    start = answer_start(reply.content) or 0
    reasoning, answer = reply.content[:start], reply.content[start:].lstrip()
    if isinstance(json_or_text(answer), dict | list):
        raise SkippedRow("failure whose recovery opens with JSON, which has no room for a reflection")
    if answer.startswith("Thought:"):
        answer = f"Thought: {thought}{answer.removeprefix('Thought:')}"
    else:
        answer = f"{'Thought: ' * answer.startswith('Action')}{thought}\n{answer}"
    return reply._replace(content=f"{reasoning}\n{answer}".strip(), reflection=True)
