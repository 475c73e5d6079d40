"""Lines for a terminal, in which no text can pass for a heading or for a trained reply."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from agentr.chat.replies import with_reasoning
from agentr.report.dialogue import Speech, clipped

_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction marks and line breaks


class Line(NamedTuple):
    style: Literal["heading", "trained", "context"]
    text: str


def dialogue_lines(speeches: Iterable[Speech]) -> Iterator[Line]:
    """Print each message. Of a prompt that an agent rebuilt, print what has not been printed yet."""
    seen: set[str] = set()
    for speech in speeches:
        if speech.part:
            yield heading(f"-- {speech.part} --")
        new = [each._replace(note="prompt") for each in speech.prompt if not each.step and each.text not in seen]
        for each in (*new, speech):
            seen.add(each.text)
            yield from margin_lines(each)


def margin_lines(speech: Speech) -> Iterator[Line]:
    """Give every line of a message a margin."""
    note = speech.note
    speaker = speech.speaker and f"{escaped(clipped(speech.speaker, 30)):>11}"
    said = "\n".join(filter(None, (with_reasoning(speech.reasoning, speech.text), *speech.calls)))
    for text in said.split("\n"):
        if speech.loss:
            yield Line("trained", f"TRAINED{speaker} | {escaped(text)}")
        else:
            yield Line("context", f"{note:7}{speaker} | {escaped(text)}")
        note, speaker = "", " " * len(speaker)


def heading(text: str = "") -> Line:
    return Line("heading", escaped(text))


def escaped(text: str) -> str:
    """Escape whatever could move the cursor, recolour the terminal or reorder its line."""
    if text.isprintable():
        return text
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) in _INVISIBLE else each for each in text)
