"""Write the tables of docs/settings.md from the declarations in agentr/config/. The text above the marker is kept."""

import json
import textwrap
from pathlib import Path
from typing import Any

from agentr.config import Section, Settings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"
MARKER = "<!-- scripts/settings_page.py writes the rest from the descriptions in agentr/config/. Edit those. -->"


def one_line(text: str | None, name: str) -> str:
    if not text:
        raise ValueError(f"{name} has no description. Write one as a docstring under its declaration.")
    return " ".join(text.split())


def default_cell(value: Any) -> str:
    """As it would be written after `--set KEY=`. An unset value is blank, and its description says what happens."""
    if value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def table(title: str, section: type[Section], prefix: str = "") -> str:
    about = one_line(section.__doc__, section.__name__)
    lines = [f"## {title}", "", textwrap.fill(about, 120, break_on_hyphens=False), ""]
    lines += ["| key | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if not isinstance(field.default, Section):
            meaning = one_line(field.description, prefix + name).replace("|", r"\|")
            lines.append(f"| `{prefix}{name}` | {default_cell(field.default)} | {meaning} |")
    return "\n".join(lines)


def page() -> str:
    introduction, marker, _ = PAGE.read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        raise ValueError(f"{PAGE} lacks the line after which its tables go: {MARKER}")
    parts = [introduction + marker, table("General", Settings)]
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, Section):
            parts.append(table(field.title or name, type(field.default), f"{name}."))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
