"""Make a run from the Agent-R authors' tree files, so that it can be spliced without a search.

The path is one `search_results_N.json` or a folder of them; `N` becomes the task id. Subfolders are not read. `--env`
is only a label (default `imported`). The run stores `splice.replay = "off"`, so splicing starts no environment, and
with `--judge value` or `end` it loads no model.

Every file is checked before anything is written. Running the same import again finishes what is missing. A run that
holds anything else, a different import included, is refused.

`--json` gives `trees`, `nodes` (roots included), `solved_tasks`, `finished_leaves`, `unfinished_leaves`, `full_score`
and `counts`.
"""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from agentr.config import Settings, load_settings
from agentr.errors import UsageError
from agentr.files import sanitize
from agentr.importers.formats import SPREAD
from agentr.importers.formats.inspect_ai import is_archive
from agentr.importers.log_files import log_files, may_be_text
from agentr.importers.rows import read_rows
from agentr.revise.samples import identity
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.store.authors_trees import FULL_PERCENT, converted, read_authors_tree
from agentr.store.origin import IMPORTED_TREES
from agentr.store.record import Record, read_record, write_record
from agentr.store.run import Run
from agentr.store.trees import save_tree

DEFAULT_ENV = "imported"
# The last are our own, which get a clear refusal.
_TREE_KEYS = ({"state", "children"}, {"visits", "children"}, {"format", "nodes"})


def holds_trees(path: str) -> bool:
    """Whether `path` is for this importer, and not for that of logs. The authors' name for a file decides first."""
    place = Path(os.path.expanduser(path))  # noqa: PTH111  (never raises)
    files = place.rglob("*") if os.path.isdir(place) else [place]  # noqa: PTH112
    if any(file.name.lower().startswith("search_results_") for file in files):
        return True
    name, file = next(log_files(path, Counter()))
    if is_archive(file) or may_be_text(file):
        return False
    first = next(read_rows(file, name, SPREAD), None)
    return (
        first is not None and isinstance(first.value, dict) and any(keys <= first.value.keys() for keys in _TREE_KEYS)
    )


def import_trees(
    path: str | Path, out: str | Path, env: str | None = None, settings: Settings | None = None
) -> dict[str, Any]:
    """Convert a tree file, or a folder of them, into iteration 1 of `out`. A bad file stops it before any write."""
    counts: Counter[str] = Counter()
    sources = [read_authors_tree(file, counts) for file in _tree_files(Path(path).expanduser(), counts)]
    task, copies = Counter(source.task for source in sources).most_common(1)[0]
    if copies > 1:
        raise UsageError(f"{path} holds {copies} files for task {task}. Rename or remove all but one.")
    # One tree cannot show the scale: its best score may be 1 of 100.
    full_score = FULL_PERCENT if any(source.top_score > 1 for source in sources) else 1
    env = sanitize(env or "").strip() or DEFAULT_ENV
    # ScienceWorld, the only one of their environments to score up to 100, has a real action named wait.
    reflection_action = "reflect" if full_score == FULL_PERCENT or env.lower() == "sciworld" else "wait"
    trees = [converted(source, env, full_score, reflection_action, counts) for source in sources]
    leaves = [node for tree in trees for node in tree.nodes[1:] if not node.children]
    result = {
        "trees": len(trees),
        "nodes": sum(len(tree.nodes) for tree in trees),
        "solved_tasks": sum(tree.best_outcome == 1 for tree in trees),
        "finished_leaves": sum(leaf.finished for leaf in leaves),
        "unfinished_leaves": sum(not leaf.finished for leaf in leaves),
        "full_score": full_score,
        "counts": dict(counts),
    }
    run = Run(out)
    with run.locked():
        claim_run(run, {IMPORTED_TREES: digest(sorted(map(_fingerprint, trees)))}, settings or Settings())
        iteration = run.iteration(1)
        for tree in trees:
            target = iteration.tree_path(tree.env, tree.task)
            if not target.exists():
                save_tree(tree, target)
        run.record_metrics(1, "import", result)
    return result


def _tree_files(path: Path, counts: Counter[str]) -> list[Path]:
    if not os.path.isdir(path):  # noqa: PTH112  (Path's method raises on a name that is too long)
        return [path]
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    files = [entry for entry in entries if entry.suffix.lower() == ".json" and not entry.is_dir()]
    if not files:
        # Subfolders are not merged: theirs hold other environments and actors, under the same task numbers.
        below = min(path.rglob("search_results_*.json"), default=None)
        remedy = f"Import one folder at a time, such as {below.parent}" if below else "Give the folder that holds them"
        raise UsageError(f"{path} holds no tree files (search_results_N.json). {remedy}.")
    others = len(entries) - len(files)
    if others:
        counts["skipped: subfolder or file that is not JSON"] += others
    return files


def _fingerprint(tree: Tree) -> str:
    steps = [(node.turn.reply, node.turn.action, node.turn.observation, node.turn.outcome) for node in tree.nodes]
    search = [(node.parent and node.parent.id, node.visits, node.total, node.finished) for node in tree.nodes]
    return digest(tree.env, tree.task, identity(tree.opening), steps, search)


def claim_run(run: Run, fingerprint: dict[str, str], settings: Settings) -> None:
    """Start the run's record, unless this same import already did."""
    if run.config.exists() and fingerprint.items() <= read_record(run).inputs.items():
        return
    if run.config.exists() or run.iterations():
        raise UsageError(f"{run.folder} already holds other work. Import into a new folder: choose another --out.")
    write_record(run, imported_record(fingerprint, settings))


def imported_record(fingerprint: dict[str, str], settings: Settings) -> Record:
    settings = load_settings(overrides={"splice.replay": "off"}, base=settings.model_dump())
    return Record(settings, inputs=dict(fingerprint), imported=True)
