"""A conversation for a person to read: its messages by speaker, and their lines for a terminal."""

import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.replies import with_reasoning
from agentr.chat.text_protocol import spelled_out

_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction marks and line breaks


class Line(NamedTuple):
    style: Literal["heading", "trained", "context"]
    text: str


class Speech(NamedTuple):
    """One message as text, with its calls and its reasoning written out."""

    speaker: str  # a role, or the actor's step; empty for a span of tokens
    text: str
    trained: bool = False
    step: int = 0  # counts the actor's replies from 1; 0 for any other message
    note: str = ""  # a word for the margin of an untrained message


def speeches(conversation: Conversation) -> Iterator[Speech]:
    step = 0
    for message in spelled_out(conversation).messages:
        text = with_reasoning(message.reasoning, message.content)
        if message.role == "assistant":
            step += 1
            yield Speech(f"step {step}", text, message.loss, step)
        else:
            yield Speech(message.role, text)


def margin_lines(speech: Speech) -> Iterator[Line]:
    """Give every line a margin, so that no text can pass for a heading or for a trained turn."""
    note = speech.note
    speaker = speech.speaker and f"{speech.speaker:>11}"
    for text in speech.text.split("\n"):
        if speech.trained:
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
