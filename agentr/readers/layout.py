"""Which files of a dataset hold the wanted config and split. Its card says so; failing that, their names do."""

import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from agentr.errors import UsageError
from agentr.files import read_json, read_text

CARD = "README.md"
EXPORT_MANIFEST = ".agentr-export.json"
OWN_TAG = "agent-r"
MAX_CARD_BYTES = 5_000_000
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_OTHER_DATA_SUFFIXES = {".csv", ".tsv", ".arrow", ".gz", ".zip", ".zst"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "eval"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)

Splits = dict[str, list[str]]  # a split's name to the patterns of its files


def folder_files(
    folder: Path, config: str | None, split: str | None, counts: Counter[str]
) -> Iterator[tuple[str, Path]]:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]
    for name in choose_files(str(folder), names, folder / CARD if CARD in names else None, config, split, counts):
        yield str(folder / name), folder / name


def is_exported(path: Path) -> bool:
    """Whether `agentr export` wrote this file, at the top of its folder."""
    manifest = path.with_name(EXPORT_MANIFEST)
    listing = read_json(manifest) if manifest.is_file() else None
    return isinstance(listing, dict) and isinstance(files := listing.get("files"), dict) and path.name in files


def choose_files(
    dataset: str, names: list[str], card: Path | None, config: str | None, split: str | None, counts: Counter[str]
) -> list[str]:
    paths = [PurePosixPath(name) for name in sorted(names)]
    paths = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    data = [str(path) for path in paths if path.suffix.lower() in _DATA_SUFFIXES and path.name not in _METADATA]
    if not data:
        raise UsageError(f"{dataset} holds no JSON, JSON Lines or Parquet file.")
    configs, defaults = _declared(card) if card else ({}, [])
    if configs:
        chosen = _by_card(dataset, data, configs, [config] if config else defaults, split or "train")
    else:
        chosen = [name for name in data if _named_for(name, config, split)]
    if not chosen:
        raise UsageError(
            f"{dataset} has no file for {f'config {config} and ' if config else ''}split {split or 'train'}. "
            f"Name one of its files, such as {data[0]}, or write {dataset}:CONFIG:SPLIT."
        )
    left_out = {
        "skipped: file of another config or split": len(data) - len(chosen),
        "skipped: file in another format": sum(path.suffix.lower() in _OTHER_DATA_SUFFIXES for path in paths),
    }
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
        found = [name for name in data if _matches(name, pattern.removeprefix("./"))]
        if not found:
            raise UsageError(f"The card of {dataset} lists {pattern}, but no JSON or Parquet file has such a name.")
        chosen.update(found)
    return sorted(chosen)


def _matches(name: str, pattern: str) -> bool:
    """Only ** crosses folders."""
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _declared(card: Path) -> tuple[dict[str, Splits], list[str]]:
    """The card's configs, and those to read when none is named: all of an export of ours, else the default one."""
    front = _FRONT_MATTER.match(read_text(card, MAX_CARD_BYTES))
    try:
        header = (yaml.safe_load(front[1]) if front else None) or {}
        entries = [entry for entry in header.get("configs") or [] if entry.get("data_files")]
        configs = {str(entry["config_name"]): _splits(entry) for entry in entries}
        if len(configs) == 1 or OWN_TAG in (header.get("tags") or []):
            return configs, list(configs)
        marked = [str(entry["config_name"]) for entry in entries if entry.get("default")]
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The header of {card} is not a valid dataset card. Fix it, or name a data file.") from error
    return configs, marked or [name for name in configs if name == "default"]


def _splits(entry: dict[str, Any]) -> Splits:
    splits: Splits = {}
    for item in _listed(entry["data_files"]):
        split, patterns = ("train", item) if isinstance(item, str) else (item["split"], item["path"])
        prefix = entry["data_dir"].rstrip("/") + "/" if entry.get("data_dir") else ""
        splits.setdefault(str(split), []).extend(prefix + pattern for pattern in _listed(patterns))
    return splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
