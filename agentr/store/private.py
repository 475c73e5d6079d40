"""What a run folder may not hold, or may not be believed about. It is kept in the user's own state folder.

A command may hold a key in any form, so a run stores only its program's name and a hash, and the whole command is kept
here. Anyone may have made a run, so a variable that it names is sent to a server only if this user once paired the two.
"""

import hashlib
import logging
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

import orjson

from agentr.config import flatten
from agentr.config.loading import KeyPath
from agentr.files import json_bytes

log = logging.getLogger(__name__)
_MARK = " <command "


def command_words(command: Any) -> list[str]:
    if isinstance(command, list):
        return list(map(str, command))
    try:
        return shlex.split(str(command))
    except ValueError:  # the environment reports a command line that it cannot start
        return str(command).split()


def command_stub(command: Any) -> str:
    """Write a command as a run stores it: `python <command 3f9a...>`."""
    words = command_words(command) or [""]
    program = PurePath(words[0].partition("=")[0].partition(" ")[0]).name  # a mistaken first word may hold more
    return f"{program}{_MARK}{_slow_hash(json_bytes(words))}>"


def is_stub(value: Any) -> bool:
    return isinstance(value, str) and _MARK in value and value.endswith(">")


def keep_command(command: Any) -> None:
    _keep("commands", command_stub(command), command)


def kept_command(stub: str) -> Any:
    """Return the whole command, or None if this user has not given it on this machine."""
    return _kept("commands", stub)


def approve_pairings(settings: Mapping[str, Any]) -> None:
    """Note that the user chose to send these variables to these servers."""
    for _, pairing in _pairings(settings):
        _keep("pairings", pairing, pairing)


def unapproved_pairings(settings: Mapping[str, Any]) -> set[KeyPath]:
    """Find the settings that would send a variable to a server to which this user never chose to send it."""
    return {path for path, pairing in _pairings(settings) if _kept("pairings", pairing) is None}


def _pairings(settings: Mapping[str, Any]) -> Iterator[tuple[KeyPath, list[Any]]]:
    """Yield each setting that names a variable, with that name and the addresses which its value may reach."""
    values = dict(flatten(settings))
    for path, value in values.items():
        if path[0] == "envs":
            own = {key: item for key, item in values.items() if key[:2] == path[:2]}
            addresses = [[key, item] for key, item in sorted(own.items()) if _is_address(key[-1], item)]
            if addresses and ((value and path[-1] == "api_key_env") or _names_variable(value)):
                yield path, [path, value, addresses]
        elif value and path[-1] == "api_key_env":
            servers = values.get(("server",) if path[0] == "engine" else (path[0], "server"))
            if servers:
                yield path, [path, value, servers]


def _is_address(name: str, value: Any) -> bool:
    if name in ("url", "server") and isinstance(value, str):
        return not value.startswith("env:")
    return "://" in str(value)


def _names_variable(value: Any) -> bool:
    """Whether the value holds an `env:NAME`, however deep in a list."""
    return b'"env:' in json_bytes(value)


@lru_cache(maxsize=64)
def _slow_hash(content: bytes) -> str:
    """Hash slowly, so that a password in the command cannot be found by trying many."""
    return hashlib.scrypt(content, salt=b"agentr command", n=2**14, r=8, p=1, dklen=12).hex()


def _path(kind: str, name: Any) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "agentr" / kind / f"{hashlib.sha256(json_bytes(name)).hexdigest()[:32]}.json"


def _kept(kind: str, name: Any) -> Any:
    try:
        return orjson.loads(_path(kind, name).read_bytes())
    except (OSError, RuntimeError, orjson.JSONDecodeError):  # RuntimeError: the user has no home folder
        return None


def _keep(kind: str, name: Any, value: Any) -> None:
    try:
        path = _path(kind, name)
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as stream:  # only its owner can read it
            stream.write(json_bytes(value))
        Path(stream.name).replace(path)
    except (OSError, RuntimeError) as error:
        log.warning(
            "Cannot write to the state folder (%s), so later commands need this one's settings again. Set "
            "XDG_STATE_HOME to a folder of your own.",
            error,
        )
