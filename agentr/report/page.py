"""The HTML file. It may load nothing, and run nothing but its own script.

Text from models and environments is never read as markup. The page needs a browser from mid-2024 or later.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2
import orjson

from agentr.config import flatten
from agentr.report import charts, findings
from agentr.report.contents import Contents
from agentr.report.curves import audit_charts, iteration_charts, rl_alarms, rl_charts, rl_losses, validation_charts
from agentr.report.dialogue import clipped
from agentr.report.figures import Comparison, Interval
from agentr.report.items import group_name
from agentr.report.summary import summary
from agentr.store.logs import ErrorLine
from agentr.store.record import public_settings
from agentr.store.results import EvalResult

_SCRIPTS = ("text.js", "find.js", "item.js", "tree.js", "main.js")
_MOST_GROUPS = 25  # on the first screen; the filters list every one
# A measure's key, its interval's key, and its name.
_MEASURES = (
    ("score", "interval", "Score"),
    ("recovery", "recovery_interval", "Recovery"),
    ("revision_from_failure", "revision_from_failure_interval", "Revision from failure"),
)


class Headline(NamedTuple):
    name: str
    first: float | None  # None if there is only one evaluation
    last: float
    interval: Interval | None


def _asset(name: str) -> str:
    return (files("agentr.report") / "assets" / name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _find(**filters: str) -> str:
    """Link to the items that pass these filters."""
    return f"#find?{urlencode(filters)}"


def _headlines(evaluations: Sequence[EvalResult]) -> list[Headline]:
    headlines = []
    for key, interval, name in _MEASURES:
        known = [each for each in evaluations if getattr(each, key) is not None]
        if known:
            first = getattr(known[0], key) if len(known) > 1 else None
            headlines.append(Headline(name, first, getattr(known[-1], key), getattr(known[-1], interval)))
    return headlines


def _failure_kinds(failures: Sequence[ErrorLine]) -> list[list[ErrorLine]]:
    kinds: dict[tuple[int, str, str], list[ErrorLine]] = defaultdict(list)
    for failure in failures:
        kinds[failure.iteration, failure.stage, failure.kind].append(failure)
    return list(kinds.values())


def _compared(comparison: Comparison) -> list[tuple[str, str, str]]:
    arms = comparison.arms.values()
    return [measure for measure in _MEASURES if any(getattr(arm, measure[0]) is not None for arm in arms)]


def _widest_difference(comparison: Comparison) -> float:
    differences = comparison.differences
    return max([0.05, *(abs(end) for each in differences for end in (each.difference or 0, *(each.interval or ())))])


def report_templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(charts=charts, findings=findings, group_name=group_name, find=_find)
    templates.filters.update(number=charts.number, rounded=charts.rounded, commas="{:,}".format, clipped=clipped)
    return templates


def render(contents: Contents) -> str:
    style, script = _asset("report.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    policy = f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
    settings = flatten(public_settings(contents.record.settings)) if contents.record else ()
    comparison = contents.comparison or Comparison(arms={})
    curves = iteration_charts(contents.evaluations, contents.lengths, contents.trained)
    page = report_templates().get_template("page.html")
    return page.render(
        run=contents,
        sentences=summary(contents),
        catalog=contents.catalog,
        most_groups=_MOST_GROUPS,
        style=style,
        script=script,
        policy=policy + "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
        headlines=_headlines([each for at, each in contents.evaluations.items() if at <= (contents.shown or 0)]),
        compared=_compared(comparison),
        widest=_widest_difference(comparison),
        curves=curves[:1] + validation_charts(contents.standings.validations) + curves[1:],
        audit_curves=audit_charts(contents.audits),
        rl_curves=rl_charts(contents.metrics, contents.validation_lines),
        alarms=rl_alarms(contents.metrics),
        rl_losses=rl_losses(contents.metrics).most_common(),
        failure_kinds=_failure_kinds(contents.failures),
        settings=[(".".join(path), orjson.dumps(value).decode()) for path, value in settings],
    )
