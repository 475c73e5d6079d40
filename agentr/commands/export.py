"""`agentr export`: runs to a dataset, to GraphML or to a model, in a folder or on the Hub.

`--json` prints `rows`, with `kinds`, `splits`, `sources`, `filtered`, `dropped` and `changed` as counts, and `path`,
`url` and `trainer_settings`. An export with no row to train on exits with status 1. A damaged row exits with 2, naming
its file and line. A stored row may have up to 64 million characters.
"""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agentr.config import Settings, load_settings
from agentr.errors import AgentRError, NothingToTrain, UsageError
from agentr.export import advice, cards, hub, weights
from agentr.export.dataset import DatasetWriter
from agentr.export.folder import CARD, replacing_export
from agentr.export.graphml import write_trees
from agentr.export.model_card import model_card
from agentr.export.older_keys import add_older_keys
from agentr.export.provenance import public_name
from agentr.export.request import CHAT_FORMATS, WEIGHT_FORMATS, Request
from agentr.export.selection import Source, open_sources, selected_rows, split_by_task
from agentr.export.tally import Tally, listing
from agentr.export.trainee import Trainee
from agentr.files import write_json
from agentr.importers.counts import ReadCounts
from agentr.seeds import derive_seed
from agentr.store.samples import warn_if_incomplete
from agentr.training.data import read_conversations
from agentr.training.mixing import draw, general_rows_needed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    result: dict[str, Any]  # what --json prints
    text: str


def export(request: Request) -> Exported:
    sources = open_sources(request)
    job = _Job(request, sources, _settings(request, sources))
    if request.push is not None:
        hub.check_repo_name(request.push)
    if request.to is not None:
        return job.run(request.to.expanduser())
    hub.require_token()  # nothing would be kept, so fail before the work
    with TemporaryDirectory(prefix="agentr-export-") as folder:
        return job.run(Path(folder))


def _settings(request: Request, sources: Sequence[Source]) -> Settings:
    """The first run's settings under the user's. A run may be a stranger's, so it cannot ask for remote code."""

    def of(source: Source) -> Settings:
        base = source.record.settings.model_dump()
        base["engine"]["trust_remote_code"] = False
        base["train"]["general_data"] = None
        if request.overrides.get("model", base["model"]) != base["model"]:
            base["sampling"]["tools"] = "auto"  # the run's choice was for the model that searched
        return load_settings(request.config, request.overrides, base)

    settings, *others = map(of, sources)
    if request.format == "trl" and len({one.engine.tokenizer or one.model for one in (settings, *others)}) > 1:
        raise UsageError("These runs used different models, and --format trl has one tokenizer. Choose it: --model.")
    if request.format in ("trl", "turns", "preference") and any(
        one.sampling.template != settings.sampling.template for one in others
    ):
        log.warning("The runs differ in sampling.template. The first run's is used for every row.")
    if settings.train.general_data:
        if request.format not in CHAT_FORMATS or request.kinds == ("preference",):
            raise UsageError(f"--general-data mixes only into conversations: --format {', '.join(CHAT_FORMATS)}.")
    elif "train.eta" in request.overrides:
        raise UsageError("--eta needs --general-data SOURCE.")
    return settings


class _Job:
    def __init__(self, request: Request, sources: Sequence[Source], settings: Settings) -> None:
        self.request, self.sources, self.settings = request, sources, settings
        self.tally = Tally()
        self.iteration: int | None = None  # of an exported adapter
        self.train_files: list[str] = []

    def run(self, folder: Path) -> Exported:
        request = self.request
        is_model = request.format in WEIGHT_FORMATS
        write = self._weights if is_model else self._trees if request.format == "graphml" else self._rows
        with replacing_export(folder) as staging:
            (staging / CARD).write_text(write(staging), encoding="utf-8", newline="\n")
        url = None
        if request.push is not None:
            try:
                url = hub.push_folder(folder, request.push, "model" if is_model else "dataset", public=request.public)
            except AgentRError as error:
                if request.to is None:
                    raise
                raise type(error)(f"{error} The export in {folder} is whole.") from None
        return self._summary(folder if request.to is not None else None, url)

    def _rows(self, folder: Path) -> str:
        for source in self.sources:
            for iteration in source.iterations:
                warn_if_incomplete(iteration)
        request, settings, tally = self.request, self.settings, self.tally
        if general := settings.train.general_data:
            _check_general_data(general, settings.train.min_reward)
        split_of = split_by_task(self.sources, request, settings.seed)
        with closing(DatasetWriter(folder, request.format, Trainee(settings, self.sources), tally)) as writer:
            for iteration, row in selected_rows(self.sources, request, tally):
                writer.add(iteration, row, split_of(row))
            self._require_rows("agentr splice")
            if general:
                self._mix(writer, general)
            configs = writer.finish()
        if request.validation and "validation" not in self._splits:
            log.warning("No row of a held-out task was exported, so there is no validation split.")
        if request.format == "sharegpt":
            write_json(folder / advice.LLAMA_FACTORY_INDEX, advice.llama_factory_index(self._splits), indent=True)
        self.train_files = configs["default"].files.get("train", [])
        return cards.dataset_card(request, self.sources, settings, tally, configs, writer.example, self._advice(None))

    def _mix(self, writer: DatasetWriter, source: str) -> None:
        needed = general_rows_needed(self.tally.agent_train, self.settings.train.eta)
        conversations = read_conversations(source, self.tally.general_reader, self.settings.train.min_reward)
        drawn = draw(conversations, needed, derive_seed(self.settings.seed, "export", "general"))
        for conversation in drawn:
            writer.add_general(conversation)
        self.tally.changed["general conversations repeated"] += len(drawn) - len(set(drawn))
        if (kept := self.tally.sources["general"]) < needed:
            log.warning("eta %s needs %d general conversations, and got %d.", self.settings.train.eta, needed, kept)

    def _trees(self, folder: Path) -> str:
        write_trees(folder, self.sources, self.request, self.tally)
        self._require_rows("agentr build-trees")
        return cards.dataset_card(self.request, self.sources, self.settings, self.tally, {}, None, self._advice(None))

    def _weights(self, folder: Path) -> str:
        chosen = weights.newest_with_adapter(self.sources[0])
        self.iteration = chosen.number
        write = weights.write_adapter if self.request.format == "adapter" else weights.write_merged
        write(folder, chosen.adapter, self.settings)
        if self.request.format == "merged":
            add_older_keys(folder)
        return model_card(self.request, Trainee(self.settings, self.sources), chosen, self._advice(None))

    @property
    def _splits(self) -> list[str]:
        return sorted({split for _, split in self.tally.written})

    def _require_rows(self, maker: str) -> None:
        if "train" in self._splits:
            return
        if self._splits:
            raise NothingToTrain("Nothing to train on: every row is of a held-out task. Lower --validation.")
        if left_out := self.tally.left_out():
            raise NothingToTrain(f"Nothing to export ({left_out}). Loosen the filter or limit that left them out.")
        raise NothingToTrain(f"Nothing to export: no run given holds {self.request.format} rows. Run {maker} first.")

    def _advice(self, folder: Path | None) -> str:
        """For a card there is no `folder`, and the text names no local path."""
        local = str(folder or cards.STAND_IN_PLACE)
        place = local if folder else self.request.push or local
        model = self.settings.model
        if self.request.format == "trl":
            model = self.settings.engine.tokenizer or model
        target = advice.Target(
            place, local, model if folder and model else public_name(model), self.train_files, self._splits
        )
        return advice.trainer_settings(self.request.format, target, self.tally.token_bound)

    def _summary(self, folder: Path | None, url: str | None) -> Exported:
        request, tally = self.request, self.tally
        settings = self._advice(folder)
        result = tally.as_json() | {"format": request.format, "path": folder and str(folder), "url": url}
        what = f"{tally.rows:,} {'trees' if request.format == 'graphml' else 'rows'}"
        if self.iteration is not None:
            what, result["iteration"] = f"iteration {self.iteration}", self.iteration
        places = [str(folder)] * bool(folder) + [f"{url} ({'public' if request.public else 'private'})"] * bool(url)
        notes = {"Rows": ", ".join(f"{kind} {split}: {n:,}" for (kind, split), n in sorted(tally.written.items()))}
        if self.settings.train.general_data:
            agent, general = tally.agent_train, tally.sources["general"]
            result["agent_share"] = share = agent / max(agent + general, 1)
            notes["Conversations for training"] = f"agent: {agent:,}, general: {general:,} (agent share {share:.3f})"
            notes["Reading the general data"] = listing(tally.general_reader.by_reason)
        notes |= {"Left out": tally.left_out(), "Changed": listing(tally.changed)}
        if tally.dropped:
            log.warning("Dropped from the export: %s", listing(tally.dropped))
        lines = [f"Exported {what} as {request.format} to {' and '.join(places)}."]
        lines += [f"{name}: {note}" for name, note in notes.items() if note]
        return Exported(result | {"trainer_settings": settings}, "\n".join([*lines, "", settings]))


def _check_general_data(source: str, min_reward: float | None) -> None:
    """Find a wrong name or shape before the agent's rows are written."""
    counts = ReadCounts()
    if next(read_conversations(source, counts, min_reward), None) is None:
        why = listing(counts.skipped) or "empty"
        raise UsageError(f"--general-data {source} holds no conversation to train on ({why}).")
