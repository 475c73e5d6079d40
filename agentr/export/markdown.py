"""Pieces of a card. Whatever came from a user, a model or an environment stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from huggingface_hub import CardData

_MARKUP = re.compile(r"[\\`*_{}\[\]<>#|~!$&@]|:(?=//)|(?<=www)\.|^[-+=]")


def text(value: object) -> str:
    """One line, with every character that could start markup written as an entity."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def code(content: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page(metadata: dict[str, Any], blocks: Iterable[str]) -> str:
    return "\n\n".join([f"---\n{CardData(**metadata).to_yaml()}\n---", *filter(None, blocks)]) + "\n"
