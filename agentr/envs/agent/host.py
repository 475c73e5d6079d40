"""Runs the user's function, a thread for each episode, in a process of its own. It imports nothing of Agent-R.

Usage: host.py CHANNEL SOURCE NAME. Over the socket CHANNEL go lines of JSON: an episode's arguments in, its end out.
"""

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

ARGUMENTS = ("task", "base_url", "api_key", "seed")


def _load(source: str, name: str) -> Callable[..., Any]:
    if source.endswith(".py"):
        path = Path(source)
        sys.path.insert(0, str(path.parent))
        module_name = path.stem  # so that a process that it spawns can import it
        if not module_name.isidentifier() or module_name in sys.modules:
            module_name = "agentr_user_agent"
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.insert(0, "")
        module = importlib.import_module(source)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        sys.exit(f"{source} has no function named {name}.")
    return function


def _caller(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    """Wrap the function, so that it gets the arguments that it names. One with other names gets all four, in order."""
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    names = [name for name in ARGUMENTS if takes_any or name in signature.parameters]
    if {"base_url", "api_key"} <= set(names) and _fits(signature, **dict.fromkeys(names)):
        return lambda given: function(**{name: given[name] for name in names})
    if _fits(signature, *ARGUMENTS):
        return lambda given: function(*(given[name] for name in ARGUMENTS))
    sys.exit(f"The function takes {signature}. It must take ({', '.join(ARGUMENTS)}).")


def _fits(signature: inspect.Signature, /, *arguments: Any, **named: Any) -> bool:
    try:
        signature.bind(*arguments, **named)
    except TypeError:
        return False
    return True


def _plain(value: Any) -> Any:
    """Convert NumPy's and PyTorch's numbers to Python's."""
    if hasattr(value, "item"):
        return value.item()
    if hasattr(value, "__float__"):
        return float(value)
    return repr(value)


def _described(error: BaseException) -> tuple[list[str], str]:
    """Name an exception's classes, and give its message. Of a group, as task groups raise, take the first."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    line = "".join(traceback.format_exception_only(error)).strip()
    return [kind.__name__ for kind in type(error).__mro__], line[:4000]


async def _awaited(pending: Any) -> Any:
    return await pending


class _EpisodeRunner:
    def __init__(self, channel: socket.socket, call: Callable[[dict[str, Any]], Any]) -> None:
        self._channel = channel
        self._call = call
        self._sending = threading.Lock()

    def send(self, **fields: Any) -> None:
        with self._sending:
            self._channel.sendall(json.dumps(fields).encode() + b"\n")

    def play(self, given: dict[str, Any]) -> None:
        try:
            result = self._call(given)
            if inspect.isawaitable(result):  # in a loop of its own, so that one episode that blocks holds up no other
                result = asyncio.run(_awaited(result))
            self.send(id=given["id"], said=json.dumps(result, default=_plain, skipkeys=True))
        except BaseException as error:
            self.send(id=given["id"], error=traceback.format_exc(limit=-6)[-4000:], raised=_described(error))


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    source, name = sys.argv[2:]
    sys.argv = [source]
    runner = _EpisodeRunner(channel, _caller(_load(source, name)))
    runner.send(ready=True)
    for line in channel.makefile("rb"):
        threading.Thread(target=runner.play, args=(json.loads(line),), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
