"""Flags that mean the same in every command, and how results are printed."""

import re
from collections.abc import Callable, Iterable, Mapping
from tempfile import TemporaryFile
from typing import Any, TypeVar

import click

from agentr.files import json_bytes

F = TypeVar("F", bound=Callable[..., Any])
_STDOUT = "agentr.stdout"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _remember_json(context: click.Context, _: click.Parameter, value: bool) -> bool:
    context.meta["agentr.json"] = value
    return value


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_remember_json, help="Print one JSON object on standard output."
)

_FLAGS = {
    "config": click.option("--config", metavar="FILE", help='TOML settings, or "quickstart".'),
    "set": click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override one setting."),
    "env": click.option(
        "--env", multiple=True, metavar="E", help="A built-in name, file.py:Class or module:Class. Repeatable."
    ),
    "model": click.option("--model", metavar="M", help="A Hub id, a folder, or a server's model name."),
    "adapter": click.option("--adapter", metavar="DIR", help="A LoRA adapter, or a run for its best one."),
    "backend": click.option("--backend", metavar="B", help="auto, vllm, vllm-server, openai or transformers."),
    "server": click.option(
        "--server",
        multiple=True,
        metavar="URL",
        help="The base URL, such as http://HOST:PORT/v1. Repeat it for replicas.",
    ),
    "tasks": click.option("--tasks", metavar="N|FILE", help="How many tasks of the split, or a file of ids."),
    "seed": click.option("--seed", type=int, help="The seed from which all others derive."),
    "concurrency": click.option("--concurrency", type=click.IntRange(1), help="Most model requests in flight."),
    "out": click.option("--out", metavar="RUN", help="The run folder."),
    "ray": click.option("--ray", metavar="ADDRESS", help='Search on a Ray cluster: its address, or "local".'),
    "shard": click.option("--shard", metavar="I/N", help="Search only this share of the tasks, for a job array."),
    "iters": click.option("--iters", type=click.IntRange(0), help="Rounds of search, splicing and training."),
    "minutes": click.option("--minutes", type=float, metavar="N", help="Plan the run to end in about this time."),
    "arms": click.option("--arms", metavar="A,B", help="Default: start, good-only, direct-revision, dpo and agent-r."),
    "seeds": click.option("--seeds", type=click.IntRange(1), help="How many seeds, counting up from --seed."),
    "algorithm": click.option(
        "--algorithm",
        metavar="A",
        help="grpo, mt-grpo, rloo, reinforce++, reinforce++-baseline, ppo, mt-ppo, gigpo, tree-grpo, starpo, starpo-s.",
    ),
    "steps": click.option("--steps", type=click.IntRange(1), help="Rounds of sampling and updating."),
    "judge": click.option("--judge", metavar="J", help="Who finds the first error: measured, actor, value or end."),
    "alpha": click.option("--alpha", type=click.FloatRange(0, 1), help="The least outcome of a good path."),
    "beta": click.option("--beta", type=click.FloatRange(0, 1), help="The gap that a pair's outcomes must exceed."),
    "replay": click.option("--replay", metavar="R", help="What is done with a spliced episode: verify, repair or off."),
}
MODEL_FLAGS = ("model", "adapter", "backend", "server", "seed", "concurrency")
SPLICE_FLAGS = ("judge", "alpha", "beta", "replay")
_SECTIONS = {
    "splice": SPLICE_FLAGS,
    "budget": ("minutes",),
    "cluster": ("ray", "shard"),
    "compare": ("arms", "seeds"),
    "rl": ("algorithm", "steps"),
}
_SETTING_OF = {flag: f"{section}.{flag}" for section, names in _SECTIONS.items() for flag in names}


class NumberOrBest(click.ParamType):  # type: ignore[type-arg]  # only newer releases of click take an argument
    """An iteration."""

    name = "N|best|last"

    def get_metavar(self, param: click.Parameter, ctx: click.Context | None = None) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        text = str(value).strip().lower()
        if text in ("best", "last"):
            return text
        if not (text.isdecimal() and len(text) < 10):
            self.fail(f"{value!r} is neither an iteration's number nor best or last.", param, ctx)
        return int(text)


def flags(*names: str) -> Callable[[F], F]:
    """Give a command `--config`, `--set`, the named flags and `--json`."""

    def decorate(command: F) -> F:
        command = json_option(command)
        for name in reversed(("config", "set", *names)):
            command = _FLAGS[name](command)
        return command

    return decorate


def overrides(given: Mapping[str, Any], **renamed: str) -> dict[str, Any]:
    """Collect the settings that a command line changes: `--set`, then the flags, which win."""
    from agentr.config import load_settings, parse_assignments

    values = parse_assignments(given["assignments"])
    for flag, value in given.items():
        if flag in ("config", "assignments") or value is None or value == ():
            continue
        if flag == "tasks" and value.removeprefix("-").isdecimal():
            value = int(value)
        elif flag == "arms":
            value = value.replace(",", " ").split()
        elif isinstance(value, tuple):
            value = list(value)
        key = renamed.get(flag) or _SETTING_OF.get(flag, flag)
        values.pop(key, None)
        values[key] = value
    load_settings(overrides=values)  # an unknown key must not pass for an argument of the API
    return values


def harmless(text: str) -> str:
    """Escape what could move the cursor, recolour the terminal or reorder a line. Tabs and line ends stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    _echo(harmless(text))


def _echo(text: str, *, end: bool = True) -> None:
    """Write to the real standard output. Everything else that prints is sent to standard error."""
    click.echo(text, file=click.get_current_context().meta.get(_STDOUT), nl=end)


def keep_stdout(context: click.Context, stream: Any) -> None:
    context.meta[_STDOUT] = stream


def emit(result: Mapping[str, Any], as_json: bool, text: str, *, styled: bool = False) -> None:
    """Print a result. `styled` text has had its own control characters escaped before it was coloured."""
    if as_json:
        _echo(_harmless_json(result))
    elif styled:
        _echo(text)
    else:
        say(text)


def emit_streamed(key: str, items: Iterable[Any], rest: Callable[[], Mapping[str, Any]]) -> None:
    """Print a JSON result whose list `key` may not fit in memory. If an item fails, none of it is printed."""
    with TemporaryFile("w+", encoding="utf-8") as spool:
        spool.write(f"{{{_harmless_json(key)}:[")
        for place, item in enumerate(items):
            spool.write(f"{',' if place else ''}{_harmless_json(item)}")
        spool.write(f"],{_harmless_json(rest()).removeprefix('{')}\n")
        spool.seek(0)
        while piece := spool.read(1 << 20):
            _echo(piece, end=False)


def _harmless_json(value: Any) -> str:
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", json_bytes(value).decode())
