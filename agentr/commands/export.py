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

from agentr.config import ModelSpec, Settings, load_settings
from agentr.errors import AgentRError, NothingToTrain, UsageError
from agentr.export import advice, cards, hub, weights
from agentr.export.dataset import DatasetWriter, HubConfig
from agentr.export.folder import CARD, replacing_export
from agentr.export.graphml import write_trees
from agentr.export.model_card import model_card
from agentr.export.older_keys import add_older_keys
from agentr.export.provenance import public_name
from agentr.export.request import CHAT_FORMATS, WEIGHT_FORMATS, Request
from agentr.export.selection import Source, StoredRow, open_sources, selected_rows, split_by_task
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
    settings = _settings(request, sources)
    job = _Job(request, sources, settings.actor, settings.seed)
    if request.push is not None:
        hub.check_repo_name(request.push)
    if request.to is not None:
        return job.run(request.to.expanduser())
    hub.require_token()  # nothing would be kept, so fail before the work
    with TemporaryDirectory(prefix="agentr-export-") as folder:
        return job.run(Path(folder))


def _settings(request: Request, sources: Sequence[Source]) -> Settings:
    """Lay the user's settings over the first run's. A run may be a stranger's, so it cannot ask for remote code."""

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
        raise UsageError(
            f"The runs differ in sampling.template, and --format {request.format} has one for all rows. Export them "
            "apart, or choose it: --set sampling.template.NAME=VALUE."
        )
    if settings.train.general_data:
        if request.format not in CHAT_FORMATS or request.kinds == ("preference",):
            raise UsageError(f"--general-data mixes only into conversations: --format {', '.join(CHAT_FORMATS)}.")
    elif "train.eta" in request.overrides:
        raise UsageError("--eta needs --general-data SOURCE.")
    return settings


class _Job:
    def __init__(self, request: Request, sources: Sequence[Source], spec: ModelSpec, seed: int) -> None:
        self.request, self.sources, self.spec, self.seed = request, sources, spec, seed
        self.trainee = Trainee(spec, sources)
        self.tally = Tally()
        self.iteration: int | None = None  # of an exported adapter
        self.train_files: list[str] = []

    def run(self, folder: Path) -> Exported:
        with replacing_export(folder) as staging:
            (staging / CARD).write_text(self._write(staging), encoding="utf-8", newline="\n")
        url = None
        if self.request.push is not None:
            url = self._push(folder, self.request.push)
        return self._summary(self.request.to and folder, url)

    def _write(self, folder: Path) -> str:
        """Write the export's files, and return its card."""
        if self.request.format in WEIGHT_FORMATS:
            return self._weights(folder)
        if self.request.format == "graphml":
            return self._trees(folder)
        return self._rows(folder)

    def _push(self, folder: Path, repo: str) -> str:
        repo_type = "model" if self.request.format in WEIGHT_FORMATS else "dataset"
        try:
            return hub.push_folder(folder, repo, repo_type, public=self.request.public)
        except AgentRError as error:
            if self.request.to is None:
                raise
            raise type(error)(f"{error} The export in {folder} is whole.") from None

    def _rows(self, folder: Path) -> str:
        for source in self.sources:
            for iteration in source.iterations:
                warn_if_incomplete(iteration)
        request, tally, general = self.request, self.tally, self.spec.train.general_data
        if general:
            _check_general_data(general, self.spec.train.min_reward)
        split_of = split_by_task(self.sources, request, self.seed)
        with closing(DatasetWriter(folder, request.format, self.trainee, tally)) as writer:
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
        return self._dataset_card(configs, writer.example)

    def _mix(self, writer: DatasetWriter, source: str) -> None:
        needed = general_rows_needed(self.tally.agent_train, self.spec.train.eta)
        conversations = read_conversations(source, self.tally.general_reader, self.spec.train.min_reward)
        drawn = draw(conversations, needed, derive_seed(self.seed, "export", "general"))
        for conversation in drawn:
            writer.add_general(conversation)
        self.tally.changed["general conversations repeated"] += len(drawn) - len(set(drawn))
        kept = self.tally.sources["general"]
        if kept < needed:
            log.warning("eta %s needs %d general conversations, and got %d.", self.spec.train.eta, needed, kept)

    def _trees(self, folder: Path) -> str:
        write_trees(folder, self.sources, self.request, self.tally)
        self._require_rows("agentr build-trees")
        return self._dataset_card({}, None)

    def _dataset_card(self, configs: dict[str, HubConfig], example: StoredRow | None) -> str:
        selection = cards.selection_notes(self.request, self.tally, self.spec.train, self.seed)
        return cards.dataset_card(
            self.request, self.sources, selection, self.tally, configs, example, self._advice(None)
        )

    def _weights(self, folder: Path) -> str:
        chosen = weights.newest_with_adapter(self.sources[0])
        self.iteration = chosen.number
        if self.request.format == "adapter":
            weights.write_adapter(folder, chosen.adapter, self.spec)
        else:
            weights.write_merged(folder, chosen.adapter, self.spec)
            add_older_keys(folder)
        return model_card(self.request, self.trainee, chosen, self._advice(None))

    @property
    def _splits(self) -> list[str]:
        return sorted({split for _, split in self.tally.written})

    def _require_rows(self, maker: str) -> None:
        if "train" in self._splits:
            return
        if self._splits:
            raise NothingToTrain("Nothing to train on: every row is of a held-out task. Lower --validation.")
        left_out = self.tally.left_out()
        if left_out:
            raise NothingToTrain(f"Nothing to export ({left_out}). Loosen the filter or limit that left them out.")
        raise NothingToTrain(f"Nothing to export: no run given holds {self.request.format} rows. Run {maker} first.")

    def _advice(self, folder: Path | None) -> str:
        """Write the trainer's settings. For a card there is no `folder`, and the text names no local path."""
        model = self.spec.model
        if self.request.format == "trl":
            model = self.spec.engine.tokenizer or model
        if folder:
            places = str(folder), str(folder), model or public_name(model)
        else:
            places = self.request.push or cards.STAND_IN_PLACE, cards.STAND_IN_PLACE, public_name(model)
        target = advice.Target(*places, self.train_files, self._splits)
        return advice.trainer_settings(self.request.format, target, self.tally.token_bound)

    def _summary(self, folder: Path | None, url: str | None) -> Exported:
        request, tally = self.request, self.tally
        settings = self._advice(folder)
        result = tally.as_json() | {"format": request.format, "path": folder and str(folder), "url": url}
        what = f"{tally.rows:,} {'trees' if request.format == 'graphml' else 'rows'}"
        if self.iteration is not None:
            what, result["iteration"] = f"iteration {self.iteration}", self.iteration
        visibility = "public" if request.public else "private"
        places = [str(place) for place in (folder, url and f"{url} ({visibility})") if place]
        notes = {"Rows": ", ".join(f"{kind} {split}: {n:,}" for (kind, split), n in sorted(tally.written.items()))}
        if self.spec.train.general_data:
            agent, general = tally.agent_train, tally.sources["general"]
            result["agent_share"] = share = agent / max(agent + general, 1)
            notes["Conversations for training"] = f"agent: {agent:,}, general: {general:,} (agent share {share:.3f})"
            notes["Reading the general data"] = listing(tally.general_reader.by_reason)
        if self.iteration is not None:
            notes["To serve it"] = "see the command in its README.md"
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
