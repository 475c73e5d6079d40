"""The episodes that an evaluation's actor failed, for the terminal and for the report."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agentr.chat.replies import with_reasoning
from agentr.chat.text_protocol import spelled_out
from agentr.errors import UsageError
from agentr.report.references import open_run
from agentr.report.transcript import Line, escaped, same_task
from agentr.store.evaluations import EVALUATION
from agentr.store.run import Run
from agentr.store.transcripts import STARTS, TRANSCRIPTS, Transcript, read_transcripts

_ENDINGS = {"done": "the episode ended", "turns": "it ran out of turns", "context": "it filled the context"}


class Said(NamedTuple):
    speaker: str  # a role, or the number of the actor's step
    note: str  # given or refused, of a step
    text: str
    by_actor: bool


@dataclass
class Failures:
    """Of one evaluation. Those from the start come first."""

    episodes: int = 0
    failed: Counter[str] = field(default_factory=Counter)  # by how the episode began
    shown: list[Transcript] = field(default_factory=list)

    @property
    def total(self) -> int:
        return sum(self.failed.values())

    @property
    def sentence(self) -> str:
        kinds = ", ".join(f"{self.failed[start]:,} {words}" for start, words in STARTS.items() if self.failed[start])
        return f"{self.total:,} of {self.episodes:,} episodes failed{f': {kinds}' if kinds else ''}."


def is_evaluation(folder: Path) -> bool:
    """Whether `agentr eval --out` made this folder."""
    return (folder / EVALUATION).is_file() and not Run(folder).config.exists()


def find_transcripts(folder: Path, number: int | None) -> Path:
    """Those of `agentr eval --out`, or else of a run's newest evaluation, or of iteration `number`."""
    if is_evaluation(folder):
        if number is not None:
            raise UsageError(f"{folder} holds one evaluation, and no iterations. Leave --iteration out.")
        places = [folder]
    else:
        places = [each.folder for each in open_run(folder).iterations() if number in (None, each.number)]
        places += [folder] * (number is None)
    found = [place / TRANSCRIPTS for place in places if (place / TRANSCRIPTS).exists()]
    if not found:
        where = folder if number is None else Run(folder).iteration(number).folder
        raise UsageError(f"{where} holds no transcripts. Make them with agentr eval --out DIR, and name that folder.")
    return found[-1]


def gather_failures(transcripts: Iterable[Transcript], most: int) -> Failures:
    failures, kept = Failures(), {start: list[Transcript]() for start in STARTS}
    for each in transcripts:
        failures.episodes += 1
        if each.failed:
            failures.failed[each.start] += 1
            if len(kept[each.start]) < most:
                kept[each.start].append(each)
    failures.shown = [each for own in kept.values() for each in own][:most]
    return failures


def failures_in(path: Path, task: str | None, most: int) -> Failures:
    """With `task`, all of that task's episodes are shown, the solved ones too."""
    if task is None:
        return gather_failures(read_transcripts(path), most)
    own = [each for each in read_transcripts(path) if same_task(each.task, task)]
    if not own:
        example = next((each.task for each in read_transcripts(path)), None)
        raise UsageError(f"{path} holds no episode of the task {task!r}. One of its tasks is {example!r}.")
    failures = gather_failures(own, most)
    failures.shown = own
    return failures


def caption(episode: Transcript) -> str:
    ending = _ENDINGS.get(episode.ending, episode.ending)
    return f"{STARTS[episode.start]}; outcome {episode.outcome:g}; {ending}"


def dialogue(episode: Transcript) -> Iterator[Said]:
    step = 0
    for message in spelled_out(episode.conversation).messages:
        text = with_reasoning(message.reasoning, message.content)
        if message.role == "assistant":
            step += 1
            note = "given" if step <= episode.given else "refused" if step in episode.refused else ""
            yield Said(f"step {step}", note, text, True)
        else:
            yield Said(message.role, "", text, False)


def failure_lines(failures: Failures) -> Iterator[Line]:
    """Every line of a message has a margin, so no text can pass for a heading."""
    for episode in failures.shown:
        yield Line("heading", escaped(f"{episode.env}, {episode.task}: {caption(episode)}"))
        for said in dialogue(episode):
            margin = f"{said.note:8}{said.speaker:>10}"
            for text in said.text.split("\n"):
                yield Line("context", f"{margin} | {escaped(text)}")
                margin = " " * len(margin)
        yield Line("context", "")
    yield Line("heading", failures.sentence)
    if len(failures.shown) < failures.total:
        yield Line("context", f"The first {len(failures.shown)} are shown. Choose others with --task or --limit.")
