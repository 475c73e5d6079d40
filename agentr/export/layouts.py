"""One conversation in each trainer's layout, with its mask kept in the way that trainer understands.

- `trl` holds exactly the tokens of Agent-R's own trainer. A sample longer than `train.max_length` is dropped and
  counted, never truncated. So is a sample that the chat template refuses. A template that rewrites earlier turns gives
  several rows for one sample.
- `turns` trains the same tokens in the same contexts. TRL also labels whatever the template writes after the
  end-of-turn token: one newline with ChatML. `sampling.template` travels in a `chat_template_kwargs` column.
- The template's arguments that an agent's call set, such as its thinking switch, shape the tokens of `trl`, join that
  column in `turns` and `preference`, and are the first message's `template` in `messages`. The rest count the loss.
- Text formats are not checked for length. The printed settings lift each trainer's limit above the longest row, by a
  bound taken from its bytes. A lower limit makes those trainers cut rows silently.
- Control-token text, such as `<|im_end|>` or `[INST]` in an observation, gets a zero-width space after its first
  character, so that it cannot become a turn boundary. Text formats find it by the shapes that common model families
  use, and `trl` uses the tokenizer's own list. A `<tool_response>` tag inside a tool's result is treated likewise. Each
  change is counted, and the tags that Agent-R itself writes are left alone.
- `agent-r` needs the run's trees, and has no place for verdict rows. The untrained observation that ends `revise_log`
  is the good path's in the tree; a repaired row ends on its last reply instead.

Tools, calls and reasoning are held like this:

- `trl` renders them by the model's chat template.
- `messages` has a `tools` column of JSON text, `tool_calls` whose `arguments` are JSON text, results in the role
  `tool`, and `reasoning_content`. `turns` and `preference` have the same, with `arguments` as objects.
- `openai` has `tools` on the row, `arguments` as JSON text, a result for every call id, and reasoning in a `<think>`
  block.
- `sharegpt`, `xtuner` and `agent-r` list the tools in the system message, and write the rest as text in `<tool_call>`,
  `<tool_response>` and `<think>`.
- `graphml` has the tools in the root's `observation`, and gives each node `calls`, `results` and `reasoning`.

These cases need care:

- A chat template without tools would drop the calls of `messages`, `turns` and `preference`, so for such a model they
  are written as text too. The model is the run's, or that of `--model`. `--set sampling.tools=native` or `text` decides
  it by hand.
- `messages` marks a reflection with `reflection`. ms-swift reads calls but leaves out `reasoning_content`. XTuner reads
  neither, so give it the `xtuner` format.
- `turns` and `preference` hold messages with calls or reasoning in a `Json` column of `datasets`, so that each has only
  its own keys. That column's parser rounds some numbers: it reads 0.3 as 0.30000000000000004. A conversation with such
  a number in a call is dropped and counted. `trl` has no such limit.
- `openai` closes a row that ends on a call with a stand-in result and a reply of weight 0, and counts it. A
  conversation whose calls and results do not match is dropped and counted.
- `sharegpt` does not use LLaMA-Factory's `function_call` and `observation` roles, which take only one result for a
  turn.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation, Message, PreferencePair
from agentr.chat.template import ESCAPED, ChatTemplate
from agentr.dialects.openai_chat import write_message
from agentr.errors import TemplateRefusal
from agentr.export.text import DEFUSED

ExportRow = dict[str, Any]
Layout = Callable[[Conversation, Counter[str]], Iterator[ExportRow]]  # the counter gains what the layout changes

IGNORED = -100
_ENDED = "The episode ended here."
_SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}


class Unfit(Exception):
    """The format cannot hold this conversation faithfully. The message is the reason under which it is counted."""


def plain(messages: Iterable[Message]) -> list[ExportRow]:
    return [{"role": message.role, "content": message.content} for message in messages]


def _tools_as_text(conversation: Conversation) -> ExportRow:
    """Write the tools as JSON text, since schemas differ in shape."""
    return {"tools": to_json(conversation.tools)} if conversation.tools else {}


def _for_template(messages: Iterable[Message]) -> list[ExportRow]:
    """As TRL hands them to a chat template: arguments are objects, and a field that is not set is absent."""
    rows = [message.as_chat() for message in messages]
    calls = [call for row in rows for call in row.get("tool_calls", ())]
    if calls and not _loads_unchanged(calls):
        raise Unfit("datasets would misread a number in a call's arguments (use --format trl)")
    return rows


def _loads_unchanged(value: Any) -> bool:
    """Whether a `Json` column gives this value back. Its parser reads 0.3 as 0.30000000000000004."""
    from datasets import Json

    try:
        return bool(Json().decode_example(to_json(value)) == value)
    except ValueError:  # an integer of over 64 bits
        return False


def _through_each_trained_turn(conversation: Conversation) -> Iterator[tuple[Message, ...]]:
    messages = conversation.messages
    return (messages[: index + 1] for index, message in enumerate(messages) if message.loss)


def _require_alternation(messages: tuple[Message, ...]) -> None:
    roles = [message.role for message in messages[messages[0].role == "system" :]]
    if roles != ["user", "assistant"] * (len(roles) // 2):
        raise Unfit("user and assistant turns do not alternate")


def _unanswered(messages: Iterable[Message]) -> list[str]:
    """The ids of the last reply's calls that have no result. Every earlier call must have its own, straight after."""
    waiting: list[str] = []
    for message in messages:
        if message.role == "tool" and message.tool_call_id in waiting:
            waiting.remove(message.tool_call_id)
        elif message.role == "tool" or waiting:
            raise Unfit("calls and results do not match")
        else:
            waiting = [call.id for call in message.tool_calls]
    return waiting


def _messages(conversation: Conversation, changed: Counter[str]) -> Iterator[ExportRow]:
    messages = [message.as_dict() | write_message(message) for message in conversation.messages]
    yield {"messages": messages} | _tools_as_text(conversation)


def _turns(conversation: Conversation, changed: Counter[str]) -> Iterator[ExportRow]:
    for part in _through_each_trained_turn(conversation):
        *prompt, completion = _for_template(part)
        yield {"prompt": prompt, "completion": [completion]} | _tools_as_text(conversation)


def pair_row(pair: PreferencePair) -> ExportRow:
    *prompt, chosen, rejected = _for_template([*pair.prompt.messages, pair.chosen, pair.rejected])
    return {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]} | _tools_as_text(pair.prompt)


def _sharegpt(conversation: Conversation, changed: Counter[str]) -> Iterator[ExportRow]:
    _require_alternation(conversation.messages)
    for part in _through_each_trained_turn(conversation):
        yield {"conversations": [{"from": _SHAREGPT_ROLES[each.role], "value": each.content} for each in part]}


def _openai(conversation: Conversation, changed: Counter[str]) -> Iterator[ExportRow]:
    waiting = _unanswered(conversation.messages)
    if waiting:
        # Every call needs a result, and a row must end on a reply. Nothing that is trained follows these messages.
        results = (Message("tool", _ENDED, tool_call_id=call) for call in waiting)
        conversation = conversation.followed_by(*results, Message("assistant", _ENDED))
        changed["a last call closed by a stand-in result and an untrained reply"] += 1
    row: ExportRow = {"messages": list(map(write_message, conversation.messages))}
    for written, message in zip(row["messages"], conversation.messages, strict=True):
        if message.role == "assistant":
            written["weight"] = int(message.loss)
    if conversation.tools:
        row["tools"] = list(conversation.tools)
    yield row


def _xtuner(conversation: Conversation, changed: Counter[str]) -> Iterator[ExportRow]:
    messages = conversation.messages
    _require_alternation(messages)
    start = int(messages[0].role == "system")
    rounds = [
        {"system": "", "input": asked.content, "output": reply.content, "output_with_loss": reply.loss}
        for asked, reply in zip(messages[start::2], messages[start + 1 :: 2], strict=True)
    ]
    if start:
        rounds[0]["system"] = messages[0].content
    yield {"conversation": rounds}


def token_layout(template: ChatTemplate, max_length: int) -> Layout:
    """Lay out our trainer's own tokens. A long row is dropped, since a cut would lose just what it trains."""

    def layout(conversation: Conversation, changed: Counter[str]) -> Iterator[ExportRow]:
        notes: Counter[str] = Counter()
        try:
            rows = template.rows(conversation, notes)
        except TemplateRefusal as refusal:
            raise Unfit(f"refused by the chat template ({refusal.reason[:120]})") from refusal
        if any(len(row.ids) > max_length for row in rows):
            raise Unfit(f"longer than train.max_length = {max_length}")
        changed[DEFUSED] += notes.pop(ESCAPED, 0)
        changed.update(notes)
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
