"""The games in a folder, by split. A game is parsed when it is first played.

The folder is laid out as `alfworld-download` writes it, `json_2.1.1/SPLIT/ID/game.tw-pddl`. Or it is packed: it holds
`grammar.twl2`, and `SPLIT.jsonl.xz` with `id`, `task` and `pddl_problem` on each line.
"""

import json
import logging
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from agentr.envs.builtin.alfworld.game import Game
from agentr.envs.builtin.alfworld.pddl import grammar_text, read_game, read_wording
from agentr.errors import UsageError
from agentr.files import read_json, read_text

log = logging.getLogger(__name__)
Games = dict[str, Callable[[], Game]]  # by id

SPLITS = {"train": ("train", "valid_train"), "validation": ("valid_seen",), "test": ("valid_unseen",)}
MAX_GAME_BYTES = 4_000_000  # the largest real ones have about 200,000
MAX_PACKED_CHARACTERS = 1_000_000_000
_RELEASE = "json_2.1.1"
_GAMES_KEPT = 1024


@cache
def find_games(folder: Path) -> dict[str, Games]:
    """List the games of each split, sorted by id. No training game is in a room of the test split."""
    root = folder / _RELEASE if (folder / _RELEASE).is_dir() else folder
    splits: dict[str, Games] = {}
    for split, names in SPLITS.items():
        games: Games = {}
        for name in names:
            packed = root / f"{name}.jsonl.xz"
            games |= _packed(packed) if packed.is_file() else _downloaded(root / name)
        splits[split] = dict(sorted(games.items()))
    if not any(splits.values()):
        raise UsageError(
            f"envs.alfworld.data: {folder} holds no games. Expected {_RELEASE}/SPLIT/TASK/TRIAL/game.tw-pddl, as "
            "alfworld-download writes them, or SPLIT.jsonl.xz beside grammar.twl2."
        )
    unseen = set(map(room_of, splits["test"]))
    for split in ("train", "validation"):
        if leaks := [id for id in splits[split] if room_of(id) in unseen]:
            log.warning("alfworld: %d %s games are in rooms of the unseen games, and are left out.", len(leaks), split)
            splits[split] = {id: game for id, game in splits[split].items() if room_of(id) not in unseen}
    return splits


def room_of(id: str) -> str:
    """An id is TYPE-OBJECT-None-TARGET-ROOM/TRIAL."""
    return id.partition("/")[0].rpartition("-")[2]


def _downloaded(folder: Path) -> Games:
    """Leave out what ALFWorld's own loader does: games that are not marked solvable, and two kinds of goal."""
    files = {path.parent.relative_to(folder).as_posix(): path for path in folder.glob("*/*/game.tw-pddl")}
    playable = {id: path for id, path in files.items() if "movable" not in id and "Sliced" not in id}
    games: Games = {id: partial(_read_file, path) for id, path in playable.items() if _is_solvable(path)}
    if len(games) < len(files):
        log.info("alfworld: %d games in %s are left out, as in ALFWorld.", len(files) - len(games), folder)
    return games


def _is_solvable(path: Path) -> bool:
    """Read a game's mark. An unknown wording is refused here, before any work is done."""
    fields = _fields(path)
    with _reading(path):
        read_wording(fields["grammar"])
    return bool(fields.get("solvable"))


def _fields(path: Path) -> dict[str, Any]:
    fields = read_json(path, MAX_GAME_BYTES)
    with _reading(path):
        _texts(fields, "pddl_problem", "grammar")
    return dict(fields)


@lru_cache(_GAMES_KEPT)
def _read_file(path: Path) -> Game:
    fields = _fields(path)
    with _reading(path):
        if not (sentence := grammar_text(fields["grammar"], "task")):
            raise ValueError("its grammar states no task")
        return read_game(fields["pddl_problem"], sentence, read_wording(fields["grammar"]))


def _packed(path: Path) -> Games:
    grammar = path.with_name("grammar.twl2")
    with _reading(grammar):
        wording = read_wording(read_text(grammar, MAX_GAME_BYTES))

    def read(id: str, sentence: str, problem: str) -> Game:
        with _reading(f"{path}, game {id}"):
            return read_game(problem, sentence, wording)

    games: Games = {}
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            with _reading(f"{path}, line {number}"):
                id, sentence, problem = _texts(json.loads(line), "id", "task", "pddl_problem")
                if id in games:
                    raise ValueError(f"a second game has the id {id!r}")
            games[id] = cache(partial(read, id, sentence, problem))
    return games


def _lines(path: Path) -> Iterator[str]:
    with _reading(path), lzma.open(path, "rt", encoding="utf-8-sig") as stream:
        total = 0
        while line := stream.readline(MAX_GAME_BYTES):
            total += len(line)
            if len(line) == MAX_GAME_BYTES or total > MAX_PACKED_CHARACTERS:
                raise ValueError(
                    f"a line may hold {MAX_GAME_BYTES:,} characters, and the file {MAX_PACKED_CHARACTERS:,}"
                )
            yield line


def _texts(fields: Any, *keys: str) -> list[str]:
    if not isinstance(fields, dict) or not all(isinstance(fields.get(key), str) for key in keys):
        raise ValueError(f"a game is a JSON object with text under {', '.join(keys)}")
    return [fields[key] for key in keys]


@contextmanager
def _reading(place: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, RecursionError, lzma.LZMAError) as error:
        raise UsageError(f"Cannot read {place}: {error}.") from error
