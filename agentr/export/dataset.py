"""Write the rows of one export, and remember what its card must declare."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentr.chat.messages import Conversation, Message, PreferencePair
from agentr.chat.template import ChatTemplate
from agentr.chat.text_protocol import spelled_out
from agentr.config import Settings
from agentr.critique.samples import Preference
from agentr.export.authors import AuthorsRows
from agentr.export.controls import defused
from agentr.export.layouts import NEED_ALTERNATION, SPELLED_OUT, TEXT_LAYOUTS, Row, alternates, token_layout
from agentr.export.schemas import PARQUET_FORMATS, schema_of
from agentr.export.selection import Stored, kind_of
from agentr.export.shards import JsonLines, ParquetShards
from agentr.export.tally import Tally
from agentr.seeds import digest
from agentr.store.run import Iteration

DEFAULT_CONFIG = "default"
_TEMPLATE_TOKENS = 32  # generous room for the header and the terminator of one message
_PREAMBLE_TOKENS = 256  # and for a template's default system prompt
_TOOLS_GROWTH = 3  # a template may indent the schemas, and explain them


@dataclass
class Config:
    schema: Any
    files: dict[str, list[str]] = field(default_factory=dict)  # by split


class DatasetWriter:
    def __init__(
        self,
        folder: Path,
        format_name: str,
        settings: Settings,
        template: ChatTemplate | None,
        tally: Tally,
        *,
        tools: bool = False,
    ) -> None:
        """With a `template`, conversations are written as its tokens. `tools` says that some rows list tools."""
        self._tools_column = tools and format_name in PARQUET_FORMATS
        self.example: Stored | None = None
        self._folder, self._format, self._tally = folder, format_name, tally
        self._tokenised = template is not None
        self._layouts = dict(TEXT_LAYOUTS)
        if template is not None:
            self._layouts[format_name] = token_layout(template, settings.train.max_length, tally.dropped)
        self._template_options = settings.sampling.template
        self._authors = AuthorsRows(tally)
        self._writers: dict[tuple[str, str], ParquetShards | JsonLines] = {}

    def add(self, iteration: Iteration, stored: Stored, split: str) -> None:
        rows: Iterable[Row]
        if isinstance(stored, Preference):
            rows = [self._pair(stored)]
        elif self._format == "agent-r":
            rows = filter(None, [self._authors.row(iteration, stored)])
        else:
            rows = self._conversation(self._as_text(stored.conversation), stored.as_row())
        if self._write(rows, kind_of(stored), split):
            self._tally.sources["agent"] += 1
            self._tally.envs[stored.env] += 1
            if self.example is None or (kind_of(stored) == "revision" != kind_of(self.example)):
                self.example = stored
            if split == "train" and not isinstance(stored, Preference):
                self._tally.agent_train += 1

    def add_general(self, messages: Sequence[Message]) -> None:
        origin = {"id": digest("general", [message[:3] for message in messages]), "kind": "general"}
        if self._write(self._conversation(messages, origin), "general", "train"):
            self._tally.sources["general"] += 1

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def configs(self) -> dict[str, Config]:
        """`default` holds every conversation, and each kind has a config of its own over the same files."""
        configs: dict[str, Config] = {}
        only_pairs = all(group == "preference" for group, _ in self._writers)
        for (group, split), writer in sorted(self._writers.items()):
            names = [DEFAULT_CONFIG] if only_pairs or group != "preference" else []
            for name in names + ([group] if group else []):
                configs.setdefault(name, Config(writer.schema)).files.setdefault(split, []).extend(writer.names)
        return configs

    def _pair(self, pair: Preference) -> Row:
        changed = self._tally.changed
        replies = (pair.pair.chosen, pair.pair.rejected)
        good, bad = (defused(self._as_text(pair.pair.prompt.followed_by(reply)), changed) for reply in replies)
        safe = replace(pair, pair=PreferencePair(Conversation(good[:-1]), good[-1], bad[-1]))
        return safe.as_row() | {"id": pair.id}

    def _as_text(self, conversation: Conversation) -> Sequence[Message]:
        self._tally.changed[SPELLED_OUT] += conversation.uses_tools
        return spelled_out(conversation).messages

    def _conversation(self, messages: Sequence[Message], origin: Row) -> Iterable[Row]:
        if not any(message.loss for message in messages):
            self._tally.dropped["no trained turn"] += 1
            return []
        if not self._tokenised:  # the template defuses exactly its own tokens
            messages = defused(messages, self._tally.changed)
        if self._format in NEED_ALTERNATION and not alternates(messages):
            self._tally.dropped["user and assistant turns do not alternate"] += 1
            return []
        bound = sum(len(message.content.encode()) + _TEMPLATE_TOKENS for message in messages) + _PREAMBLE_TOKENS
        self._tally.token_bound = max(self._tally.token_bound, bound)
        return (origin | row for row in self._layouts[self._format](messages))

    def _write(self, rows: Iterable[Row], kind: str, split: str) -> bool:
        """Whether there was any row."""
        layout = "preference" if kind == "preference" else self._format
        constants = {}
        if self._template_options and layout in ("turns", "preference"):
            constants["chat_template_kwargs"] = self._template_options  # TRL hands this column to the template
        group = kind if self._format in PARQUET_FORMATS else ""
        written = 0
        for row in rows:
            if (group, split) not in self._writers:
                container, stem = (ParquetShards, f"{group}/{split}") if group else (JsonLines, split)
                schema = schema_of(layout, constants, tools=self._tools_column and layout != "trl")
                self._writers[group, split] = container(self._folder, stem, schema)
            writer = self._writers[group, split]
            writer.write({name: row[name] for name in writer.schema.names if name in row} | constants)
            self._tally.written[kind, split] += 1
            written += 1
        return written > 0
