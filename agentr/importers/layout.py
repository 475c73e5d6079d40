"""Which files of a dataset hold the wanted config and split. Its card says so; failing that, their names do.

The `configs` in a dataset's README.md say which files belong to a config and a split. The default split is `train`.
With no config named, a card tagged `agent-r` gives all its configs and any other card gives its default one. Without
`configs`, every JSON, JSON Lines and Parquet file is read, except hidden ones and those whose path has the word
`validation`, `valid`, `val`, `dev`, `test` or `eval` and not `train`. CSV and Arrow files are read if there are no
others.

`datasets.load_dataset_builder` is not used for this: it trains on `Test.jsonl`, prefers text files to fewer JSON ones,
and fetches any address that a local card names.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from agentr.errors import UsageError
from agentr.files import read_text

CARD = "README.md"
OTHER_FILES = "skipped: file of another config or split"
OWN_TAG = "agent-r"
MAX_CARD_BYTES = 5_000_000
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".arrow"}  # beside the others, these are more often figures than data
_PACKED_SUFFIXES = {".gz", ".zip", ".zst"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "eval"}

Splits = dict[str, list[str]]  # a split's name to the patterns of its files


def folder_files(
    folder: Path, config: str | None, split: str | None, counts: Counter[str]
) -> Iterator[tuple[str, Path]]:
    if (folder / "dataset_dict.json").is_file():
        folder = _saved_split(folder, split or "train", counts)
    elif _is_saved(folder) and split not in (None, "train"):
        raise UsageError(f"{folder} is a saved dataset without splits. Name the folder alone.")
    if _is_saved(folder):
        yield str(folder), folder
        return
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]
    for name in choose_files(str(folder), names, folder.joinpath, config, split, counts):
        yield str(folder / name), folder / name


def is_dataset(folder: Path) -> bool:
    """Whether the folder itself says which files are its data: it was saved by `datasets`, or its card lists them."""
    if (folder / "dataset_dict.json").is_file() or _is_saved(folder):
        return True
    return (folder / CARD).is_file() and bool(_declared(folder / CARD)[0])


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it. Only its state says which Arrow files are data and which are caches."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_split(folder: Path, split: str, counts: Counter[str]) -> Path:
    splits = sorted(path.name for path in folder.iterdir() if _is_saved(path))
    if split not in splits:
        raise UsageError(f"{folder} has no split {split}. Choose from {', '.join(splits)}, as {folder}::SPLIT.")
    counts += Counter({OTHER_FILES: len(splits) - 1})
    return folder / split


def choose_files(
    dataset: str,
    names: list[str],
    fetch: Callable[[str], Path],
    config: str | None,
    split: str | None,
    counts: Counter[str],
) -> list[str]:
    """Choose among the `names` of a dataset's files. `fetch` gives the local path of its card."""
    paths = [PurePosixPath(name) for name in sorted(names)]
    paths = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    paths = [path for path in paths if path.name not in _METADATA and not fnmatchcase(path.name, "cache-*.arrow")]
    data, tables, packed = (
        [str(path) for path in paths if path.suffix.lower() in suffixes]
        for suffixes in (_DATA_SUFFIXES, _TABLE_SUFFIXES, _PACKED_SUFFIXES)
    )
    if not data and not tables:
        raise UsageError(f"{dataset} holds no JSON, JSON Lines, Parquet, Arrow or CSV file.")
    configs: dict[str, Splits] = {}
    if CARD in names:
        configs, defaults = _declared(fetch(CARD))
    if configs or not data:
        data, tables = data + tables, []
    if configs:
        chosen = _by_card(dataset, data, configs, [config] if config else defaults, split or "train")
    else:
        chosen = [name for name in data if _named_for(name, config, split)]
    if not chosen:
        wanted = f"split {split or 'train'}"
        if config:
            wanted = f"config {config} and {wanted}"
        raise UsageError(
            f"{dataset} has no file for {wanted}. Name one of its files, such as {data[0]}, or write "
            f"{dataset}:CONFIG:SPLIT."
        )
    left_out = {OTHER_FILES: len(data) - len(chosen), "skipped: file in another format": len(tables + packed)}
    counts.update(+Counter(left_out))
    return chosen


def _named_for(name: str, config: str | None, split: str | None) -> bool:
    if config is not None and not name.startswith(f"{config}/"):
        return False
    words = re.split(r"[^a-z]+", name.lower())
    if split in (None, "train"):
        return "train" in words or not _HELD_OUT.intersection(words)
    return re.search(rf"(?<![a-z]){re.escape(str(split))}(?![a-z])", name, re.IGNORECASE) is not None


def _by_card(dataset: str, data: list[str], configs: dict[str, Splits], wanted: list[str], split: str) -> list[str]:
    if not wanted or wanted[0] not in configs:
        raise UsageError(f"Choose a config of {dataset}, as {dataset}:CONFIG. It has {', '.join(configs)}.")
    if not any(split in configs[name] for name in wanted):
        raise UsageError(
            f"{dataset} has no split {split}. Choose from {', '.join(configs[wanted[0]])}, "
            f"as {dataset}:{wanted[0]}:SPLIT."
        )
    chosen: set[str] = set()
    for pattern in (pattern for name in wanted for pattern in configs[name].get(split, [])):
        found = [name for name in data if _matches(name, pattern)]
        if not found:
            raise UsageError(f"The card of {dataset} lists {pattern}, but no data file has such a name.")
        chosen.update(found)
    return sorted(chosen)


def _matches(name: str, pattern: str) -> bool:
    """Whether a name fits a card's pattern, in which only ** crosses folders."""
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _declared(card: Path) -> tuple[dict[str, Splits], list[str]]:
    """Read a card's configs, and those to use when none is named: all of an export of ours, else the default one."""
    text = read_text(card, MAX_CARD_BYTES)
    if not text.lstrip().startswith("---"):  # the library would warn that there is no header
        return {}, []
    import yaml
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    configs: dict[str, Splits] = {}
    try:
        header = DatasetCard(text, ignore_metadata_errors=True).data
        declared = MetadataConfigs.from_dataset_card_data(header)
        for name, entry in declared.items():
            if entry.get("data_files"):
                folder = PurePosixPath(entry.get("data_dir") or "")
                splits = sanitize_patterns(entry["data_files"]).items()
                configs[str(name)] = {str(split): [str(folder / each) for each in files] for split, files in splits}
        if OWN_TAG in (header.get("tags") or []):
            return configs, list(configs)
        marked = [str(name) for name, entry in declared.items() if entry.get("default")]
        return configs, marked or [name for name in configs if name == "default" or len(configs) == 1]
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The header of {card} is not a valid dataset card. Fix it, or name a data file.") from error
