"""Write the rows of one export, and remember what its card must declare."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation, PreferencePair
from agentr.export.authors import AuthorsRows
from agentr.export.layouts import TEXT_LAYOUTS, ExportRow, Unfit, pair_row, token_layout
from agentr.export.schemas import (
    MESSAGE_COLUMNS,
    PARQUET_FORMATS,
    TEMPLATE_COLUMN,
    TRL_TEXT_FORMATS,
    column_names,
    schema_of,
)
from agentr.export.selection import StoredRow, kind_of
from agentr.export.shards import JsonLines, ParquetShards
from agentr.export.tally import Tally
from agentr.export.text import defused, reasoning_as_text, tools_as_text
from agentr.export.trainee import Trainee
from agentr.revise.samples import Preference, Sample, identity
from agentr.seeds import digest
from agentr.store.run import Iteration

DEFAULT_CONFIG = "default"
_TEMPLATE_FORMATS = ("messages", "turns", "preference")  # their trainers hand each field to a chat template
TEMPLATE_LEFT_OUT = "a call's thinking switch left out (trl, turns, preference and messages keep it)"
_TEMPLATE_TOKENS = 32  # generous room for the header and the terminator of one message
_PREAMBLE_TOKENS = 256  # and for a template's default system prompt
_JSON_GROWTH = 3  # a template may indent schemas and arguments, and explain them


@dataclass
class HubConfig:
    """One config of a dataset, as its card declares it."""

    schema: Any
    files: dict[str, list[str]] = field(default_factory=dict)  # by split


class DatasetWriter:
    def __init__(self, folder: Path, format_name: str, trainee: Trainee, tally: Tally) -> None:
        self.example: StoredRow | None = None
        self._folder, self._format, self._trainee, self._tally = folder, format_name, trainee, tally
        self._layouts = dict(TEXT_LAYOUTS)
        if format_name == "trl":
            self._layouts["trl"] = token_layout(trainee.template, trainee.spec.train.max_length)
        self._authors = AuthorsRows()
        self._writers: dict[tuple[str, str], ParquetShards | JsonLines] = {}
        self._used: dict[str, set[str]] = defaultdict(set)  # by layout: the columns and message fields seen

    def add(self, iteration: Iteration, stored: StoredRow, split: str) -> None:
        if self._write(partial(self._stored_rows, iteration, stored), kind_of(stored), split):
            self._tally.sources["agent"] += 1
            self._tally.envs[stored.env] += 1
            if self.example is None or (kind_of(stored) == "revision" != kind_of(self.example)):
                self.example = stored
            if split == "train" and isinstance(stored, Sample):
                self._tally.agent_train += 1

    def add_general(self, conversation: Conversation) -> None:
        origin = {"id": digest("general", identity(conversation)), "kind": "general"}
        if self._write(partial(self._rows, conversation, origin), "general", "train"):
            self._tally.sources["general"] += 1

    def finish(self) -> dict[str, HubConfig]:
        """Complete the files. `default` holds every conversation, and each kind has a config over the same files."""
        configs: dict[str, HubConfig] = {}
        only_pairs = all(group == "preference" for group, _ in self._writers)
        for (group, split), writer in sorted(self._writers.items()):
            layout = self._layout_of(group)
            schema = schema_of(layout, self._constants(layout), self._used[layout])
            files = writer.finish(schema)
            names = [group]
            if only_pairs or group != "preference":
                names = [DEFAULT_CONFIG, group]
            for name in filter(None, names):
                configs.setdefault(name, HubConfig(schema)).files.setdefault(split, []).extend(files)
        return configs

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _stored_rows(self, iteration: Iteration, stored: StoredRow, changed: Counter[str]) -> Iterable[ExportRow]:
        if isinstance(stored, Preference):
            return [self._pair(stored, changed)]
        if self._format == "agent-r":
            return [self._authors.row(iteration, stored, changed) | self._own_template(stored.conversation, changed)]
        return self._rows(stored.conversation, _origin(stored), changed)

    def _pair(self, stored: Preference, changed: Counter[str]) -> ExportRow:
        pair = stored.pair
        both = self._fitted(pair.prompt.followed_by(pair.chosen, pair.rejected), changed)
        row = pair_row(PreferencePair(both.before(-2), *both.messages[-2:]))
        return _origin(stored) | row | self._template_column(pair.prompt)

    def _rows(self, conversation: Conversation, origin: ExportRow, changed: Counter[str]) -> Iterator[ExportRow]:
        if not any(message.loss for message in conversation.messages):
            raise Unfit("no trained turn")
        origin = origin | self._own_template(conversation, changed)
        if self._format != "trl":  # where the template itself defuses exactly its own tokens, and writes the tools
            conversation = self._fitted(conversation, changed)
        return (origin | row for row in self._layouts[self._format](conversation, changed))

    def _own_template(self, conversation: Conversation, changed: Counter[str]) -> ExportRow:
        """Return the column for the template's arguments that a call set, or count that this format has no place."""
        if self._format in TRL_TEXT_FORMATS:
            return self._template_column(conversation)
        if conversation.messages[0].template and self._format not in ("messages", "trl"):
            changed[TEMPLATE_LEFT_OUT] += 1
        return {}

    def _template_column(self, conversation: Conversation) -> ExportRow:
        own = conversation.messages[0].template
        return {TEMPLATE_COLUMN: self._trainee.spec.sampling.template | json.loads(own)} if own else {}

    def _fitted(self, conversation: Conversation, changed: Counter[str]) -> Conversation:
        """Rewrite a conversation with only the fields that this format's trainer reads."""
        template, conversation = conversation.messages[0].template, defused(conversation, changed)
        if conversation.uses_tools and not self._holds_tools(conversation):
            conversation = tools_as_text(conversation, changed)
        if self._format not in _TEMPLATE_FORMATS:
            conversation = reasoning_as_text(conversation, changed)
        self._tally.token_bound = max(self._tally.token_bound, _token_bound(conversation))
        return conversation.with_template(template)  # tools as text may have brought a new first message

    def _holds_tools(self, conversation: Conversation) -> bool:
        if self._format in _TEMPLATE_FORMATS:
            return self._trainee.takes_tools
        return self._format == "openai" and not conversation.calls_are_text

    def _layout_of(self, kind: str) -> str:
        return "preference" if kind == "preference" else self._format

    def _constants(self, layout: str) -> ExportRow:
        """Return the columns that a row has unless it brings its own. TRL hands them to the template."""
        options = self._trainee.spec.sampling.template
        if options and layout in TRL_TEXT_FORMATS:
            return {TEMPLATE_COLUMN: options}
        return {}

    def _write(self, make_rows: Callable[[Counter[str]], Iterable[ExportRow]], kind: str, split: str) -> bool:
        """Write all the rows of one conversation, or else count why none is written. Says which it did."""
        changed: Counter[str] = Counter()
        try:
            rows = list(make_rows(changed))
        except Unfit as reason:
            self._tally.dropped[str(reason)] += 1
            return False
        self._tally.changed.update(changed)
        self._tally.written[kind, split] += len(rows)
        layout, writer = self._layout_of(kind), self._writer(kind, split)
        for row in rows:
            kept = {name: row[name] for name in column_names(layout) if name in row}
            messages = (message for column in MESSAGE_COLUMNS for message in kept.get(column, ()))
            self._used[layout].update(kept, *messages)
            writer.write(self._constants(layout) | kept)
        return True

    def _writer(self, kind: str, split: str) -> ParquetShards | JsonLines:
        """Open a split's writer on first use. Parquet has a folder for each kind, and JSON Lines one file for all."""
        group = kind if self._format in PARQUET_FORMATS else ""
        if (group, split) not in self._writers:
            if group:
                self._writers[group, split] = ParquetShards(self._folder, f"{group}/{split}")
            else:
                self._writers[group, split] = JsonLines(self._folder, split)
        return self._writers[group, split]


def _origin(stored: StoredRow) -> ExportRow:
    """All that a stored row says besides its conversation."""
    left_out = ("tools", "steps", "first_error", *MESSAGE_COLUMNS)
    return {name: value for name, value in stored.as_row().items() if name not in left_out}


def _token_bound(conversation: Conversation) -> int:
    """Bound a conversation's tokens by its bytes, which no tokenizer exceeds."""
    messages = conversation.messages
    text = "".join(message.content + message.reasoning for message in messages)
    objects = [*conversation.tools, *(call.as_dict() for message in messages for call in message.tool_calls)]
    written = len(text.encode()) + _JSON_GROWTH * sum(len(to_json(each).encode()) for each in objects)
    return written + _TEMPLATE_TOKENS * len(messages) + _PREAMBLE_TOKENS
