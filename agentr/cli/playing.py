"""`agentr play`: one episode, typed at a prompt or fed as JSON Lines."""

import asyncio
import sys
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import click
import orjson

from agentr.chat.grammar import Grammar, read_reply, write_reply
from agentr.chat.replies import Reply
from agentr.chat.text_protocol import spelled_out
from agentr.cli.options import emit, flags, overrides, say
from agentr.errors import UsageError

if TYPE_CHECKING:
    from agentr.config import EnvironmentsSpec
    from agentr.envs.episode import Episode


@click.command("play")
@click.option("--task", metavar="T", help="A task id. Default: the first training task.")
@flags("env", "seed")
def play_command(task: str | None, as_json: bool, **given: Any) -> None:
    """Play one episode yourself.

    Type an action on each line. With --json, each line is a JSON string that holds a whole model reply.
    """
    from agentr.config import load_settings

    settings = load_settings(given["config"], overrides(given))
    if len(settings.env) > 1:
        raise UsageError("play takes one --env.")
    # The loop runs only for a step, so that waiting for input can be interrupted.
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            _play(runner, runner.run(_start(stack, settings.environments, task)), as_json)
        finally:
            runner.run(stack.aclose())


async def _start(stack: AsyncExitStack, spec: "EnvironmentsSpec", task: str | None) -> "Episode":
    from agentr.envs.episode import Episode
    from agentr.envs.splits import choose_tasks, known_tasks
    from agentr.runtime.environments import open_environments

    (pool,) = (await stack.enter_async_context(open_environments(spec))).values()
    tasks = await choose_tasks(pool, "train", None, 0) if task is None else await known_tasks(pool, [task])
    return await Episode.start(pool, tasks[0], spec.seed)


def _play(runner: asyncio.Runner, episode: "Episode", as_json: bool) -> None:
    emit(
        {"observation": episode.first},
        as_json,
        "\n\n".join(message.content for message in spelled_out(episode.opening).messages),
    )
    number, grammar = 0, episode.grammar
    while not episode.done:
        if not as_json:
            click.echo("> ", nl=False, err=True)
        line = sys.stdin.readline()
        if not line:
            break
        number += 1
        line = line.removeprefix("\ufeff").strip()
        if line:
            reply = _json_reply(grammar, line, number) if as_json else _typed_reply(grammar, line)
            turn = runner.run(episode.take(reply))
            fields = {"action": turn.action, "observation": turn.observation, "reward": turn.reward, "done": turn.done}
            text = turn.observation
            if not turn.valid:
                text += "\n[refused]"
            emit(fields | {"valid": turn.valid}, as_json, text)
    if not as_json:
        say(f"{'Done' if episode.done else 'Stopped'}. Outcome: {episode.outcome:g}")


def _typed_reply(grammar: Grammar, line: str) -> Reply:
    reply = read_reply(grammar, line)
    if reply.action is None:  # a bare action
        return write_reply(grammar, line)
    return reply


def _json_reply(grammar: Grammar, line: str, number: int) -> Reply:
    try:
        text = orjson.loads(line)
    except orjson.JSONDecodeError:
        text = None
    if not isinstance(text, str):
        raise UsageError(f'Line {number} of the input is not a JSON string, such as "Action: look".')
    return read_reply(grammar, text)
