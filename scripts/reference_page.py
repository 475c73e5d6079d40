"""Write the tables of docs/settings.md from the docstrings in the code. The text above the marker is kept."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any

from agentr.config import Section, Settings
from agentr.envs.agent.endings import LOSE_ON
from agentr.envs.contract import Hooks
from agentr.envs.registry import BUILT_IN, find_class
from agentr.envs.tools.env import ToolEnv
from agentr.envs.traits import ClassTraits, Traits
from agentr.revise.drops import Drop
from agentr.revise.samples import Sample
from agentr.store.diagnosis import Cause, Finding
from agentr.store.results import Scores
from agentr.store.trees import _Statistics, _Step
from agentr.store.turns import StoredTurn, _Unchanged

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"
MARKER = "<!-- scripts/reference_page.py writes the rest from the docstrings in the code. Edit those. -->"
INTERNAL = {  # members that serve only the built-in environments
    *("step_message", "recall", "abandon", "hooks", "default_instances"),
    *("inline_reflections", "takes_rubric", "starts_programs"),
}


def one_line(text: str | None, name: str) -> str:
    if not text:
        raise ValueError(f"{name} has no description. Write one as a docstring under its declaration.")
    return " ".join(text.split())


def default_cell(value: Any) -> str:
    """As it would be written after `--set KEY=`. An unset or long value is blank, and its description says more."""
    if value in (None, [], (), {}, inspect.Parameter.empty) or "\n" in str(value):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def part(title: str, about: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"## {title}", "", textwrap.fill(about, 120, break_on_hyphens=False), ""]
    head, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (columns, *rows))
    return "\n".join([*lines, head, "|---" * len(columns) + "|", *body])


def table(title: str, section: type[Section], prefix: str = "") -> str:
    rows = [
        (f"`{prefix}{name}`", default_cell(field.default), one_line(field.description, prefix + name))
        for name, field in section.model_fields.items()
        if not isinstance(field.default, Section)
    ]
    return part(title, one_line(section.__doc__, section.__name__), ("key", "default", "meaning"), rows)


def summary(cls: type) -> str:
    return one_line((cls.__doc__ or "").partition("\n\n")[0], cls.__name__)


def options(name: str) -> str:
    """List what the `Args:` of an environment's class, and of its bases, describe."""
    cls = find_class(BUILT_IN[name])
    texts = (inspect.cleandoc(base.__doc__ or "").partition("\nArgs:\n")[2] for base in reversed(cls.__mro__))
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", "\n".join(texts), re.MULTILINE)
    parameters = inspect.signature(cls).parameters
    rows = [
        (f"`envs.{name}.{key}`", default_cell(parameters[key].default), one_line(text, key)) for key, text in entries
    ]
    return part(f"Options of {name}", summary(cls), ("key", "default", "meaning"), rows)


def described(cls: type) -> Iterator[tuple[str, str]]:
    """Yield the public methods and attributes of a class that have a docstring."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    for node, after in pairwise([*definition.body, None]):
        match node, after:
            case ast.FunctionDef(name=name, decorator_list=[]), _ if text := ast.get_docstring(node):
                yield f"{name}({', '.join(each.arg for each in node.args.args[1:])})", text
            case (ast.AnnAssign(target=target) | ast.Assign(targets=[target]), ast.Expr(ast.Constant(str(text)))):
                yield cls[target.id].value if issubclass(cls, Enum) else target.id, text


def members(title: str, column: str, classes: Sequence[type], about: str = "", *, methods: bool = False) -> str:
    rows = [
        (f"`{name}`", one_line(text, name))
        for cls in classes
        for name, text in described(cls)
        if name.partition("(")[0] not in INTERNAL and not name.startswith("_") and (methods or "(" not in name)
    ]
    return part(title, about or summary(classes[0]), (column, "meaning"), rows)


def beyond_settings() -> Iterator[str]:
    for name in sorted(BUILT_IN):
        yield options(name)
        if name == "agent":
            yield textwrap.fill(f"By default, `lose_on` has {', '.join(f'`{each}`' for each in LOSE_ON)}.", 120)
    yield members("Methods of an environment", "method", [Hooks], methods=True)
    about = "An environment may set any of these. `blocking` and `slow_start` count only on its class."
    yield members("Attributes of an environment", "attribute", [Traits, ClassTraits], about)
    yield members("Members of a ToolEnv", "member", [ToolEnv], methods=True)
    yield members("Measures", "measure", [Scores])
    yield members("Fields of a finding", "field", [Finding])
    yield members("Causes of a failure", "cause", [Cause])
    yield members("Reasons for a dropped row", "reason", [Drop])
    yield members("Fields of a row", "field", [Sample])
    yield members("Fields of a node", "field", [_Step, StoredTurn, _Unchanged, _Statistics])


def page() -> str:
    introduction, marker, _ = PAGE.read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        raise ValueError(f"{PAGE} lacks the line after which its tables go: {MARKER}")
    parts = [introduction + marker, table("General", Settings)]
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, Section):
            parts.append(table(field.title or name, type(field.default), f"{name}."))
    return "\n\n".join([*parts, *beyond_settings()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
