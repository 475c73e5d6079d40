"""The questions of each split, and their pooled paragraphs. They are read once, for all instances.

Files may be in any format that Agent-R reads, in HotpotQA's layout (its authors' or the Hub's), MuSiQue's or
FlashRAG's. With a retrieval server, `question` and `answer` are enough. `answer`, `answers` or `golden_answers` may be
a list, and any answer in it matches. A row may hold 64 million characters. A task's id is the dataset's.

Without `test`, a folder or Hub dataset holds out its `validation` and `dev` files, or else its `test` files. A source
with none holds out a fifth of its questions, chosen by their text. These are left out and counted: rows with no answer,
unanswerable ones, repeats, and training questions that are also held out.

`hotpotqa` stands for `hf:hotpotqa/hotpot_qa:distractor`, and `musique` for `hf:dgslibisey/MuSiQue`, a third party's
copy. Both names were tested only against a stand-in for the Hub. HotpotQA is under CC BY-SA 4.0 and MuSiQue under CC BY
4.0; exported rows quote them.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from agentr.envs.builtin.qa.generated import generate, is_generated
from agentr.envs.builtin.qa.metrics import words
from agentr.envs.builtin.qa.questions import Passage, Question, read_question
from agentr.envs.builtin.qa.retrieval import Bm25
from agentr.errors import UsageError
from agentr.importers.fields import BadRow, SkippedRow
from agentr.importers.layout import OTHER_FILES
from agentr.importers.rows import read_rows
from agentr.importers.sources import source_files
from agentr.seeds import digest

log = logging.getLogger(__name__)
ON_THE_HUB = {"hotpotqa": "hf:hotpotqa/hotpot_qa:distractor", "musique": "hf:dgslibisey/MuSiQue"}
_HELD_OUT = (("validation", "dev", "valid", "val"), ("test",))  # test comes last: the official files have no answers
_CARVED_SHARE = 0.2

Sources = tuple[str, ...]
Files = list[tuple[str, Path]]


@dataclass(frozen=True)
class Dataset:
    questions: dict[str, Question]
    splits: dict[str, list[str]]
    passages: list[Passage]

    @cached_property
    def index(self) -> Bm25:
        if not any(words(passage.text) for passage in self.passages):
            raise UsageError("envs.qa: the questions come without paragraphs. Name a retrieval server in envs.qa.url.")
        return Bm25(self.passages)


def load_dataset(data: Sources, test: Sources) -> Dataset:
    """Without `test`, each source of `data` gives its own held-out split, or else a fifth of its questions."""
    return _load(data, test, tuple(map(_stamp, data + test)))


def _stamp(source: str) -> object:
    with suppress(OSError, ValueError, RuntimeError):
        status = Path(source).expanduser().stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


@lru_cache(maxsize=4)
def _load(data: Sources, test: Sources, stamps: object) -> Dataset:
    notes: Counter[str] = Counter()
    train: list[Question] = []
    held_out: list[Question] = []
    for source in (ON_THE_HUB.get(name.lower(), name) for name in data):
        if is_generated(source):
            own, tested = generate(source)
            train += own
            if not test:
                held_out += tested
            continue
        files, others = _training_files(source, notes, tested=not test)
        questions = _read(files, notes)
        if test or others:
            train += questions
            held_out += _read(others, notes)
        else:
            ranked = sorted(questions, key=lambda question: digest("qa", words(question.text)))
            count = max(1, round(len(ranked) * _CARVED_SHARE))
            held_out += ranked[:count]
            train += ranked[count:]
    for source in (ON_THE_HUB.get(name.lower(), name) for name in test):
        if is_generated(source):
            held_out += generate(source)[1]
        else:
            held_out += _read(_held_out_files(source) or list(source_files(source, Counter())), notes)
    dataset = _pooled(train, held_out, notes)
    for note, count in sorted((+notes).items()):
        log.warning("qa: %s (%d).", note, count)
    if not dataset.questions:
        raise UsageError(f"envs.qa.data: {', '.join(data)} holds no question with an answer.")
    return dataset


def _training_files(source: str, notes: Counter[str], *, tested: bool) -> tuple[Files, Files]:
    """The source's training files and, if `tested`, its held-out ones. With only the latter, it trains on those."""
    skipped: Counter[str] = Counter()
    try:
        files = list(source_files(source, skipped))
    except UsageError:
        if not (files := _held_out_files(source)):
            raise
    others = []
    if tested:
        others = [file for file in _held_out_files(source) if file not in files]
    skipped[OTHER_FILES] -= len(others)
    notes += skipped
    return files, others


def _held_out_files(source: str) -> Files:
    found: Files = []
    if os.path.isfile(os.path.expanduser(source)):  # noqa: PTH111, PTH113  (these never raise)
        return found
    for splits in _HELD_OUT:
        for split in splits:
            with suppress(UsageError):  # it has no such split
                found += source_files(source, Counter(), split)
        if found:
            break
    return list(dict.fromkeys(found))


def _read(files: Iterable[tuple[str, Path]], notes: Counter[str]) -> list[Question]:
    questions = []
    for name, path in files:
        for place, value in read_rows(path, name):
            try:
                questions.append(read_question(value, notes))
            except BadRow as problem:
                raise UsageError(f"{place}: {problem}. See docs/environments.md.") from None
            except SkippedRow as reason:
                notes[f"skipped: {reason}"] += 1
    return questions


def _pooled(train: list[Question], test: list[Question], notes: Counter[str]) -> Dataset:
    questions: dict[str, Question] = {}
    splits: dict[str, list[str]] = {"train": [], "test": []}
    asked: dict[str, str] = {}
    for split, members in (("test", test), ("train", train)):  # test first, so that it keeps what both have
        for question in members:
            key = " ".join(words(question.text))
            if asked.get(key) == split:
                notes["skipped: a repeat"] += 1
            elif key in asked:
                notes["skipped: training question also in test"] += 1
            elif question.id in questions:
                raise UsageError(f"envs.qa: two different questions have the id {question.id!r}. Change one.")
            else:
                asked[key], questions[question.id] = split, question._replace(passages=())
                splits[split].append(question.id)
    passages = sorted({passage for question in train + test for passage in question.passages})
    return Dataset(questions, splits, passages)
