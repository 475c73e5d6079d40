"""The episodes of an evaluation or an import, for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from agentr.errors import UsageError
from agentr.report.dialogue import Speech, episode_speeches, step_speeches
from agentr.report.facts import episode_facts
from agentr.report.printing import Line, dialogue_lines, heading, margin_lines
from agentr.report.references import open_run
from agentr.report.transcript import same_task
from agentr.store.diagnosis import DIAGNOSIS, Diagnosis, Finding, has_diagnosis, read_diagnosis, read_episodes
from agentr.store.evaluations import EVALUATION
from agentr.store.run import Run
from agentr.store.transcripts import STARTS, TRANSCRIPTS, Header, as_row, read_transcripts
from agentr.trajectory import Start, Trajectory
from agentr.wording import amount


@dataclass
class Tally:
    """Of one file's episodes."""

    episodes: int = 0
    unrewarded: int = 0
    failed: Counter[str] = field(default_factory=Counter)  # by how the episode began

    def add(self, start: str, outcome: float | None) -> None:
        self.episodes += 1
        self.unrewarded += outcome is None
        self.failed[start] += outcome is not None and outcome < 1

    @property
    def sentence(self) -> str:
        if self.unrewarded == self.episodes > 0:
            return f"None of the {self.episodes:,} episodes has a reward."
        kinds = ", ".join(f"{self.failed[start]:,} {words}" for start, words in STARTS.items() if self.failed[start])
        if self.failed[Start.PLAIN] == self.failed.total():
            kinds = ""
        sentence = (
            f"{self.failed.total():,} of {amount(self.episodes, 'episode')} failed{f': {kinds}' if kinds else ''}."
        )
        return f"{sentence} {self.unrewarded:,} have no reward." if self.unrewarded else sentence


def is_evaluation(folder: Path) -> bool:
    """Whether `agentr eval --out` made this folder."""
    return (folder / EVALUATION).is_file() and not Run(folder).config.exists()


def find_transcripts(folder: Path, number: int | None) -> Path:
    """Those of `agentr eval --out`, or else of a run's newest evaluation, or of iteration `number`."""
    if is_evaluation(folder) or (has_diagnosis(folder) and not Run(folder).config.exists()):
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


class Diagnosed:
    """A diagnosis with its episodes. Its findings can be looked up by an equal episode from another file."""

    def __init__(self, diagnosis: Diagnosis, episodes: Sequence[Trajectory]) -> None:
        self.diagnosis = diagnosis
        self.episodes = episodes
        self._unclaimed: dict[Hashable, list[int]] = defaultdict(list)
        self._better: dict[Hashable, list[int]] = defaultdict(list)
        for number, finding in reversed(list(enumerate(diagnosis.findings))):
            self._unclaimed[None if finding.episode is None else _key(episodes[finding.episode])].append(number)
        for place in {each.better_episode for each in diagnosis.findings}:
            if place is not None:
                self._better[_key(episodes[place])].append(place)

    @classmethod
    def read(cls, folder: Path) -> Self:
        diagnosis = read_diagnosis(folder)
        return cls(diagnosis, read_episodes(folder, diagnosis))

    def claim(self, episode: Trajectory) -> int | None:
        """Return the number of a finding about this episode. Each is given out once."""
        numbers = self._unclaimed.get(_key(episode))
        return numbers.pop() if numbers else None

    def claim_better(self, episode: Trajectory) -> int | None:
        """Likewise, return the place of an equal episode that some finding calls better."""
        places = self._better.get(_key(episode))
        return places.pop() if places else None

    def unclaimed(self) -> list[int]:
        return sorted(number for numbers in self._unclaimed.values() for number in numbers)

    def unclaimed_better(self) -> list[int]:
        return sorted(place for places in self._better.values() for place in places)

    def better_reply(self, finding: Finding) -> list[Speech]:
        if finding.better_episode is None:
            return []
        return step_speeches(self.episodes[finding.better_episode], finding.better_step or finding.step)


def _key(episode: Trajectory) -> Hashable:
    return episode.task, episode.start, episode.outcome, episode.turns


class Chosen:
    """Up to `most` episodes that did not succeed, or all those of `task`. `tally` is complete once they have ended."""

    def __init__(self, folder: Path, number: int | None, task: str | None, most: int) -> None:
        self._task, self._most = task, most
        self.tally = Tally()
        self._diagnosed = Diagnosed.read(folder) if has_diagnosis(folder) and number is None else None
        alone = self._diagnosed and not any((*folder.glob(TRANSCRIPTS), *folder.glob(f"iter-*/{TRANSCRIPTS}")))
        self.path = folder / DIAGNOSIS if alone else find_transcripts(folder, number)

    def __iter__(self) -> Iterator[Trajectory]:
        """Failures from the start come first, each as soon as it is read."""
        if self._diagnosed and self.path.name == DIAGNOSIS:
            yield from self._of_diagnosis(self._diagnosed)
            return
        later, room = [], self._most
        for episode in read_transcripts(self.path, self._wanted):
            if self._task is not None or (episode.failed and episode.start is Start.PLAIN):
                room -= 1
                yield episode
            else:
                later.append(episode)
        if self._task is not None and not self.tally.episodes:
            example = next((each.task.id for each in read_transcripts(self.path)), None)
            raise UsageError(
                f"{self.path} holds no episode of the task {self._task!r}. One of its tasks is {example!r}."
            )
        yield from sorted(later, key=lambda each: (not each.failed, list(Start).index(each.start)))[: max(0, room)]

    def _wanted(self, header: Header) -> bool:
        if self._task is not None and not same_task(header.task, self._task):
            return False
        self.tally.add(header.start, header.outcome)
        if self._task is not None:
            return True
        if header.outcome is None:
            return self.tally.unrewarded <= self._most
        return header.outcome < 1 and self.tally.failed[header.start] <= self._most

    def _of_diagnosis(self, diagnosed: Diagnosed) -> list[Trajectory]:
        diagnosis = diagnosed.diagnosis
        self.tally = Tally(diagnosis.episodes, failed=Counter({Start.PLAIN: diagnosis.failed}))
        own = (each for each in diagnosis.findings if self._task is None or same_task(each.task, self._task))
        return [diagnosed.episodes[each.episode] for each in own if each.episode is not None][: self._most]

    def as_json(self) -> dict[str, Any]:
        rows = list(map(as_row, self))
        counts = {"episodes": self.tally.episodes, "failed": self.tally.failed.total()}
        return {"path": str(self.path), **counts, "transcripts": rows}

    def lines(self) -> Iterator[Line]:
        shown = 0
        for episode in self:
            shown += 1
            yield from self._episode_lines(episode)
        yield heading(self.tally.sentence)
        if shown < self.tally.failed.total() + self.tally.unrewarded:
            yield Line("context", f"The first {shown} are shown. Choose others with --task or --limit.")

    def _episode_lines(self, episode: Trajectory) -> Iterator[Line]:
        diagnosed = self._diagnosed
        number = diagnosed.claim(episode) if diagnosed else None
        finding = diagnosed.diagnosis.findings[number] if diagnosed and number is not None else None
        yield heading(f"{episode.task.env}, {episode.task.id}: {'; '.join(episode_facts(episode))}")
        if finding:
            yield heading(finding.detail)
        yield from dialogue_lines(episode_speeches(episode, finding.step if finding else None))
        if episode.reason:
            yield from margin_lines(Speech("reason", episode.reason))
        if diagnosed and finding and (better := diagnosed.better_reply(finding)):
            yield heading("-- a better reply --")
            yield from dialogue_lines(better)
        yield Line("context", "")
