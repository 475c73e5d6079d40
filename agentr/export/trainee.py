"""The model that an export is for: the first run's, or the one that `--model` names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from agentr.chat.template import ChatTemplate
from agentr.config import ModelSpec
from agentr.export.selection import Source
from agentr.model.source import ModelText, load_text
from agentr.store.origin import origin_of
from agentr.store.resume import tool_protocol


@dataclass
class Trainee:
    spec: ModelSpec
    sources: Sequence[Source]

    @cached_property
    def text(self) -> ModelText:
        return load_text(self.spec, self.sources[0].record.today)

    @property
    def template(self) -> ChatTemplate:
        return self.text.template

    @cached_property
    def takes_tools(self) -> bool:
        """Whether its chat template writes tools and calls. One that does not would drop them without a word."""
        if self.spec.sampling.tools != "auto":
            return self.spec.sampling.tools == "native"
        own_runs = [source for source in self.sources if source.record.settings.model == self.spec.model]
        searched = any(origin_of(source.run, source.record) == "search" for source in own_runs)
        if self.spec.model and not searched:
            return self.template.native_syntax is not None
        # A search has asked the template already, unless the text protocol was a setting's or a chat server's choice.
        return not any(_template_chose(source) and tool_protocol(source.run) == "text" for source in own_runs)


def _template_chose(source: Source) -> bool:
    settings = source.record.settings
    return settings.backend != "openai" and settings.sampling.tools == "auto"
