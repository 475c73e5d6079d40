"""The README.md of an exported dataset.

Cards and model files name no server, key or local path. A model in a local folder appears by its last path part.
"""

from collections.abc import Sequence
from typing import Any

import orjson

from agentr.chat.messages import rewrite_json
from agentr.config import Train
from agentr.export import markdown
from agentr.export.advice import quoted
from agentr.export.dataset import DEFAULT_CONFIG, HubConfig
from agentr.export.provenance import how_made, public_name, replay_results, terms
from agentr.export.request import Request
from agentr.export.schemas import card_features
from agentr.export.selection import Source, StoredRow
from agentr.export.tally import Tally, listing
from agentr.revise.samples import Preference
from agentr.store.origin import origin_of
from agentr.wording import amount

STAND_IN_PLACE = "path/to/this/folder"
_EXAMPLE_MESSAGES = 16
_EXAMPLE_CHARACTERS = 400
_TAGS = ["agent-r", "self-reflection", "synthetic"]
_GENERATED = (
    "The agent's text and the verdicts are model-generated, and no person has checked them. Observations come from "
    "the environments, and a reflection may be drawn from a fixed list of sentences."
)
_LOGGED = (
    "Some or all come from logged episodes, which may hold what people wrote. A reflection is drawn from a fixed list "
    "of sentences."
)
_KINDS = {
    "revision": "a failed path up to its mistake, a reflection, then a better path; the mistake is not for training",
    "correction": "the better reply at a state where an error had no way back, and what follows it",
    "good": "a path that reached a high outcome",
    "verdict": "the model judging one step",
    "preference": "the better and the worse reply where two paths part",
    "general": "general chat data, mixed in",
    "tree": "one task's search tree",
}


def dataset_card(
    request: Request,
    sources: Sequence[Source],
    selection: str,
    tally: Tally,
    configs: dict[str, HubConfig],
    example: StoredRow | None,
    advice: str,
) -> str:
    """Write the card. `selection` is what `selection_notes` gave."""
    title = "Agent-R search trees" if request.format == "graphml" else "Agent-R self-correction data"
    tags, authorship = _TAGS, _GENERATED
    if any(origin_of(source.run, source.record) == "logs" for source in sources):
        tags, authorship = ["agent-r"], _LOGGED
    metadata = {"pretty_name": title, "license": request.license, "task_categories": ["text-generation"], "tags": tags}
    counts = [(kind, split, rows, _KINDS[kind]) for (kind, split), rows in sorted(tally.written.items())]
    blocks = [
        f"# {title}",
        f"{amount(tally.rows, 'row')} in the `{request.format}` format of Agent-R. {authorship}",
        "## Counts",
        markdown.table(("Kind", "Split", "Rows", "What a row is"), counts),
        selection,
        "## Loading",
    ]
    if configs:
        place = quoted(request.push or STAND_IN_PLACE)
        loading = [f"data = datasets.load_dataset({place}, {quoted(name)})" for name in configs]
        blocks.append(markdown.code("\n".join(["import datasets", "", *loading]), "python"))
    blocks.append(markdown.code(advice, "text"))
    if example:
        blocks += _example(example) + replay_results(sources, tally.envs)
    return markdown.page(metadata | _declarations(configs), blocks + how_made(sources) + terms(sources, tally.envs))


def _declarations(configs: dict[str, HubConfig]) -> dict[str, Any]:
    if not configs:
        return {"viewer": False}
    return {
        "configs": [
            {
                "config_name": name,
                "default": name == DEFAULT_CONFIG,
                "data_files": [{"split": split, "path": list(files)} for split, files in sorted(config.files.items())],
            }
            for name, config in configs.items()
        ],
        "dataset_info": [
            {"config_name": name, "features": card_features(config.schema)} for name, config in configs.items()
        ],
    }


def selection_notes(request: Request, tally: Tally, train: Train, seed: int) -> str:
    """List how the rows were chosen, changed and mixed."""
    filters: dict[str, list[Any]] = {
        "iterations": list(request.iterations),
        "environments": [public_name(env) for env in request.envs],
        "kinds": list(request.kinds),
        "replay": list(request.replay),
    }
    if request.min_reward is not None:
        filters["least reward"] = [request.min_reward]
    notes = {
        "Filters": "; ".join(f"{name} {', '.join(map(str, kept))}" for name, kept in filters.items() if kept),
        "Validation": request.validation and f"{request.validation:.0%} of tasks, drawn with seed {seed}",
        "Left out": tally.left_out(),
        "Changed": listing(tally.changed),
    }
    if tally.sources["general"]:
        notes["General data"] = (
            f"{tally.sources['general']:,} conversations from {public_name(train.general_data)}, under its "
            f"own terms, beside {tally.agent_train:,} of the agent's (eta {train.eta})"
        )
    return "\n".join(f"- {name}: {markdown.text(note)}" for name, note in notes.items() if note)


def _example(example: StoredRow) -> list[str]:
    row = example.as_row()
    if isinstance(example, Preference):
        messages = row["prompt"] + [{side: _reply(row[side][0])} for side in ("chosen", "rejected")]
    else:
        messages = row["messages"]
    lines = [orjson.dumps(rewrite_json(one, _shortened)).decode() for one in messages]
    extra = len(lines) - _EXAMPLE_MESSAGES
    if extra > 0:
        lines[2 : 2 + extra] = [f"... {extra} more messages"]
    lead = f"A {row['kind']} row's conversation, a message on each line. Long messages are shortened here."
    return ["## Example", lead, markdown.code("\n".join(lines), "text")]


def _reply(message: dict[str, Any]) -> Any:
    """Its text alone, if it has nothing else."""
    return message["content"] if message.keys() == {"role", "content"} else message


def _shortened(value: str) -> str:
    if len(value) <= _EXAMPLE_CHARACTERS:
        return value
    return f"{value[: _EXAMPLE_CHARACTERS // 2]} ... {value[-_EXAMPLE_CHARACTERS // 2 :]}"
