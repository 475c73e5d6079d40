"""What an environment says to a fixed list of actions, in this process or in another."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from agentr.chat.text_protocol import spelled_out
from agentr.config import EnvironmentsSpec, Settings
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import env_name
from agentr.errors import AgentRError, EnvironmentFault
from agentr.runtime.environments import open_environments

Answers = list[str]  # the opening, and then what each step gave


class Script(NamedTuple):
    task: str
    seed: int
    actions: list[str]
    recorded: list[str] | None = None  # each step's; the first play fills it, so that unrepeatable tools run once


def opening_text(episode: Episode) -> str:
    return "\n".join(message.content for message in spelled_out(episode.opening).messages)


def _answers(episode: Episode) -> Answers:
    steps = (f"{turn.observation} (reward {turn.reward:g}{', done' * turn.done})" for turn in episode.turns)
    return [opening_text(episode), *steps]


async def record(pool: EnvPool, *scripts: Script) -> list[Answers]:
    """Play the scripts at once, each on its own instance, a step of each in turn."""
    episodes = [await Episode.start(pool, script.task, script.seed) for script in scripts]
    try:
        for step in range(max(len(script.actions) for script in scripts)):
            for episode, script in zip(episodes, scripts, strict=True):
                if step < len(script.actions) and not episode.done:
                    await _take_step(episode, script, step)
    finally:
        for episode in episodes:
            episode.close()
    return [_answers(episode) for episode in episodes]


async def _take_step(episode: Episode, script: Script, step: int) -> None:
    if script.recorded and step < len(script.recorded):
        await episode.act(script.actions[step], script.recorded[step])
        return
    turn = await episode.act(script.actions[step])
    if script.recorded is not None:
        script.recorded.append(turn.recorded)


def first_difference(scripts: Sequence[Script], ours: Sequence[Answers], theirs: Sequence[Answers]) -> str | None:
    for script, one, other in zip(scripts, ours, theirs, strict=True):
        for step, (said, then) in enumerate(zip(one, other, strict=False)):
            if said != then:
                start = max(0, len(os.path.commonprefix([said, then])) - 30)  # noqa: RUF071
                place = f"step {step} ({script.actions[step - 1]!r})" if step else "the opening"
                return f"on task {script.task!r}, {place} gave {said[start:][:90]!r} and then {then[start:][:90]!r}"
    return None


async def record_elsewhere(
    spec: EnvironmentsSpec, name: str, scripts: Sequence[Script], hash_seed: int
) -> list[Answers]:
    """Play each script in a new process whose strings hash differently. Settings go by pipe: they may hold a key."""
    own = {
        "env": [reference for reference in spec.env if env_name(reference) == name],
        "envs": {key: options for key, options in spec.envs.items() if key.lower() == name},
        "pool": spec.pool.model_dump(),
    }
    request = orjson.dumps({"settings": own, "scripts": [list(script) for script in scripts]})
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "transcripts.json"
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__, str(answer)),
            env=os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            _, complaints = await process.communicate(request)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise EnvironmentFault(complaints.decode(errors="replace").strip().rpartition("\n")[2])
        answers: list[Answers] = orjson.loads(answer.read_bytes())
        return answers


async def _serve(answer: Path) -> None:
    request = orjson.loads(sys.stdin.buffer.read())
    async with open_environments(Settings.model_validate(request["settings"]).environments) as pools:
        (pool,) = pools.values()
        answer.write_bytes(orjson.dumps([(await record(pool, Script(*script)))[0] for script in request["scripts"]]))


if __name__ == "__main__":
    try:
        asyncio.run(_serve(Path(sys.argv[1])))
    except AgentRError as error:
        sys.exit(str(error))
