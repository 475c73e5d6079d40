"""The process that holds one Gymnasium-style environment for `gym.py`. It speaks JSON, a line at a time.

It imports nothing from Agent-R, so that it runs in any Python that has the environment.
"""

import importlib
import json
import os
import random
import runpy
import sys
from typing import Any


def seed_globals(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        importlib.import_module("numpy.random").seed(seed)


def make(factory: str, positional: list[str], named: dict[str, Any]) -> Any:
    source, _, name = factory.rpartition(":")
    if source.endswith(".py"):
        sys.path.append(os.path.dirname(source))  # noqa: PTH120
        build = runpy.run_path(source)[name]
    else:
        build = getattr(importlib.import_module(source), name)
    seed_globals(0)
    return build(*positional, **named)


def text_of(observation: Any, info: Any) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"the observation is of type {type(observation).__name__}. Wrap the environment to give text.")
    suffix = isinstance(info, dict) and info.get("suffix")  # where GEM's games put the board
    if suffix and isinstance(suffix, str):
        return f"{observation.rstrip()}\n{suffix}"
    return observation


def unpacked(result: Any, method: str, names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names.split()):
        raise TypeError(f"{method}() must return ({names}), as in Gymnasium.")
    return result


def reset(env: Any, seed: int) -> dict[str, Any]:
    seed_globals(seed)
    return {"observation": text_of(*unpacked(env.reset(seed=seed), "reset", "observation, info"))}


def step(env: Any, action: str) -> dict[str, Any]:
    names = "observation, reward, terminated, truncated, info"
    observation, reward, terminated, truncated, info = unpacked(env.step(action), "step", names)
    flags = info if isinstance(info, dict) else {}
    success = flags.get("is_success", flags.get("success"))
    return {
        "observation": text_of(observation, info),
        "reward": float(reward),
        "done": bool(terminated or truncated),
        "valid": bool(flags.get("action_is_valid", True)),
        "success": None if success is None else bool(success),
    }


def main() -> None:
    # The environment must neither read the requests nor print among the replies.
    lines, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    env: Any = None
    for line in lines:
        method, *arguments = json.loads(line)
        reply: dict[str, Any] = {}
        try:
            if method == "make":
                sys.path += [path for path in arguments[0] if path not in sys.path]
                env = make(*arguments[1:])
            elif method == "close":
                getattr(env, "close", lambda: None)()
            elif method == "reset":
                reply = reset(env, *arguments)
            else:
                reply = step(env, *arguments)
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:1000]}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
