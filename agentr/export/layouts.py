"""One conversation in each trainer's layout, with its mask kept in the way that trainer understands."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from agentr.chat.messages import Conversation, Message
from agentr.chat.template import ChatTemplate

Row = dict[str, Any]
Layout = Callable[[Sequence[Message]], Iterator[Row]]

IGNORED = -100
NEED_ALTERNATION = ("sharegpt", "xtuner")
SPELLED_OUT = "tools written as text, in Agent-R1's protocol and not by the model's own template"
_SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}


def plain(messages: Iterable[Message]) -> list[Row]:
    return [{"role": message.role, "content": message.content} for message in messages]


def alternates(messages: Sequence[Message]) -> bool:
    roles = [message.role for message in messages[messages[0].role == "system" :]]
    return roles == ["user", "assistant"] * (len(roles) // 2)


def _messages(messages: Sequence[Message]) -> Iterator[Row]:
    yield {
        "messages": [{"role": message.role, "content": message.content, "loss": message.loss} for message in messages]
    }


def _through_each_trained_turn(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    return (messages[: index + 1] for index, message in enumerate(messages) if message.loss)


def _turns(messages: Sequence[Message]) -> Iterator[Row]:
    for part in _through_each_trained_turn(messages):
        yield {"prompt": plain(part[:-1]), "completion": plain(part[-1:])}


def _sharegpt(messages: Sequence[Message]) -> Iterator[Row]:
    for part in _through_each_trained_turn(messages):
        yield {"conversations": [{"from": _SHAREGPT_ROLES[role], "value": content} for role, content, *_ in part]}


def _openai(messages: Sequence[Message]) -> Iterator[Row]:
    yield {
        "messages": [
            {"role": role, "content": content} | ({"weight": int(loss)} if role == "assistant" else {})
            for role, content, loss, *_ in messages
        ]
    }


def _xtuner(messages: Sequence[Message]) -> Iterator[Row]:
    start = int(messages[0].role == "system")
    rounds = [
        {"system": "", "input": asked.content, "output": reply.content, "output_with_loss": reply.loss}
        for asked, reply in zip(messages[start::2], messages[start + 1 :: 2], strict=True)
    ]
    if start:
        rounds[0]["system"] = messages[0].content
    yield {"conversation": rounds}


def token_layout(template: ChatTemplate, max_length: int, dropped: Counter[str]) -> Layout:
    """Our trainer's own tokens. A long row is dropped: what it trains comes last, so a cut would lose just that."""

    def layout(messages: Sequence[Message]) -> Iterator[Row]:
        rows = template.rows(Conversation(tuple(messages)))
        if any(len(row.ids) > max_length for row in rows):
            dropped[f"longer than train.max_length = {max_length}"] += 1
            return
        for row in rows:
            labels = [token if trained else IGNORED for token, trained in zip(row.ids, row.trained, strict=True)]
            yield {"input_ids": row.ids, "labels": labels}

    return layout


TEXT_LAYOUTS: dict[str, Layout] = {
    "messages": _messages,
    "turns": _turns,
    "sharegpt": _sharegpt,
    "openai": _openai,
    "xtuner": _xtuner,
}
