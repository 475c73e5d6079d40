"""What an export is asked for, and which options go together. Light enough for `--help`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentr.errors import UsageError

CHAT_FORMATS = ("messages", "trl", "turns", "sharegpt", "openai", "xtuner")
ROW_FORMATS = (*CHAT_FORMATS, "preference", "agent-r")
WEIGHT_FORMATS = ("adapter", "merged")
FORMATS = (*ROW_FORMATS, "graphml", *WEIGHT_FORMATS)
SAMPLE_KINDS = ("good", "revision", "correction", "verdict")
KINDS = (*SAMPLE_KINDS, "preference")
REPLAY_STATES = ("verified", "repaired", "off")


@dataclass(frozen=True)
class Request:
    """What `agentr export` was asked for. An empty filter keeps everything."""

    runs: tuple[Path, ...]
    format: str = "messages"
    to: Path | None = None
    push: str | None = None
    public: bool = False
    license: str | None = None
    iterations: tuple[int | str, ...] = ()  # numbers, or "best"
    envs: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    replay: tuple[str, ...] = ()
    min_reward: float | None = None
    validation: float = 0.0  # the share of tasks held out
    config: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # laid over the first run's settings

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise UsageError(f"Unknown --format {self.format}. Choose from {', '.join(FORMATS)}.")
        if not self.runs:
            raise UsageError("Name at least one run to export.")
        if self.to is None and self.push is None:
            raise UsageError("Say where the export goes: --to DIR, --push REPO, or both.")
        if self.public and self.push is None:
            raise UsageError("--public needs --push REPO.")
        if not 0 <= self.validation < 1:
            raise UsageError("--validation is the share of tasks held out: at least 0, and below 1.")
        if self.min_reward is not None and not 0 <= self.min_reward <= 1:
            raise UsageError("--min-reward is an outcome, from 0 to 1.")
        if self.license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]{0,63}", self.license):
            raise UsageError("--license takes one of the Hub's identifiers, such as apache-2.0 or cc-by-4.0.")
        if self.format in WEIGHT_FORMATS and (len(self.runs) > 1 or len(self.iterations) > 1):
            raise UsageError(f"--format {self.format} takes one run, and at most one --iteration.")
        self._refuse_idle_options()

    def _refuse_idle_options(self) -> None:
        suits = {
            "--env": (self.envs, (*ROW_FORMATS, "graphml")),
            "--min-reward": (self.min_reward is not None, (*ROW_FORMATS, "graphml")),
            "--kind": (self.kinds, ROW_FORMATS),
            "--kind preference": ("preference" in self.kinds, ("messages", "preference")),
            "--kind good, revision or verdict": (set(self.kinds) - {"preference"}, (*CHAT_FORMATS, "agent-r")),
            "--replay": (self.replay, (*CHAT_FORMATS, "agent-r")),
            "--validation": (self.validation, ROW_FORMATS),
        }
        for option, (given, formats) in suits.items():
            if given and self.format not in formats:
                raise UsageError(f"{option} does not apply to --format {self.format}, only to {', '.join(formats)}.")

    @property
    def wanted_kinds(self) -> tuple[str, ...]:
        if self.format == "preference":
            return ("preference",)
        return self.kinds or SAMPLE_KINDS
