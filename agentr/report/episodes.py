"""The episodes that an evaluation's actor failed, for the terminal and for the report."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from agentr.errors import UsageError
from agentr.report.printing import Line, Speech, heading, margin_lines, speeches
from agentr.report.references import open_run
from agentr.report.transcript import same_task
from agentr.store.evaluations import EVALUATION
from agentr.store.run import Run
from agentr.store.transcripts import STARTS, TRANSCRIPTS, read_transcripts
from agentr.trajectory import Trajectory

_ENDINGS = {"done": "the episode ended", "turns": "it ran out of turns", "context": "it filled the context"}


@dataclass
class Failures:
    """Of one evaluation. Those from the start come first."""

    episodes: int = 0
    failed: Counter[str] = field(default_factory=Counter)  # by how the episode began
    shown: list[Trajectory] = field(default_factory=list)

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


def gather_failures(transcripts: Iterable[Trajectory], most: int) -> Failures:
    failures, kept = Failures(), {start: list[Trajectory]() for start in STARTS}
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
    own = [each for each in read_transcripts(path) if same_task(each.task.id, task)]
    if not own:
        example = next((each.task.id for each in read_transcripts(path)), None)
        raise UsageError(f"{path} holds no episode of the task {task!r}. One of its tasks is {example!r}.")
    failures = gather_failures(own, most)
    failures.shown = own
    return failures


def caption(episode: Trajectory) -> str:
    ending = _ENDINGS.get(episode.ending or "", "it could go on")
    return f"{STARTS[episode.start]}; outcome {episode.outcome:g}; {ending}"


def dialogue(episode: Trajectory) -> Iterator[Speech]:
    """Yield an episode's messages, with a note on each step that was given or refused."""
    notes = {step: "refused" for step, turn in enumerate(episode.turns, 1) if not turn.valid}
    notes |= dict.fromkeys(range(1, episode.given + 1), "given")
    for speech in speeches(episode.conversation):
        yield speech._replace(trained=False, note=notes.get(speech.step, ""))


def failure_lines(failures: Failures) -> Iterator[Line]:
    for episode in failures.shown:
        yield heading(f"{episode.task.env}, {episode.task.id}: {caption(episode)}")
        for speech in dialogue(episode):
            yield from margin_lines(speech)
        yield Line("context", "")
    yield heading(failures.sentence)
    if len(failures.shown) < failures.total:
        yield Line("context", f"The first {len(failures.shown)} are shown. Choose others with --task or --limit.")
