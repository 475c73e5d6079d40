"""The settings that set each arm of `agentr compare` apart."""

from typing import Any

from agentr.config import ARMS, Settings, flatten, load_settings
from agentr.envs.rubric import has_rubric
from agentr.errors import UsageError
from agentr.evaluation.differences import GUIDED, REFERENCE

START = "start"
IMITATION = "imitation"
PAPER = "paper"
_KNOWN = (*ARMS, GUIDED, IMITATION, PAPER)
_MAY_DIFFER = ("splice", "train", "judge", "guide", "teacher")
_BUDGET = (("train", "epochs"), ("train", "batch_rows"), ("train", "rank"), ("train", "lora_alpha"))


def _built_in(settings: Settings) -> dict[str, dict[str, Any]]:
    """A baseline may fill, with rows of its own kind, all the room that the method has for each task."""
    splice = settings.splice
    room = splice.max_pairs + splice.max_good + splice.verdict_rows
    unjudged = {"splice.judge": "end", "splice.judge_model": None, "splice.verdict_rows": 0, "splice.fallback": "last"}
    if has_rubric(settings):  # the judge's model also gives the rewards, which all arms must share
        del unjudged["splice.judge_model"]
    unguided: dict[str, dict[str, Any]] = {
        START: {},
        REFERENCE: {},
        PAPER: {"splice.judge": "actor", "search.adaptive": False},
        IMITATION: unjudged,
        "good-only": unjudged | {"splice.max_pairs": 0, "splice.max_good": room},
        "direct-revision": unjudged | {"splice.max_pairs": room - splice.max_good},
        "dpo": unjudged
        | {"splice.max_pairs": room, "splice.replay": "off", "train.objective": "dpo", "train.general_data": None},
    }
    guide = "expert" if settings.guide.source == "none" else settings.guide.source
    return {name: own | {"guide.source": "none"} for name, own in unguided.items()} | {GUIDED: {"guide.source": guide}}


def arm_settings(settings: Settings) -> dict[str, Settings]:
    """Return each listed arm's settings, and those of `start`, on whose work the others build."""
    own = settings.compare.settings
    unknown = [name for name in settings.compare.arms if name not in (*_KNOWN, *own)]
    if unknown:
        raise UsageError(
            f"There is no arm {unknown[0]}. Choose from {', '.join(_KNOWN)}, or describe it under "
            f"[compare.settings.{unknown[0]}]."
        )
    arms, presets = {}, _built_in(settings)
    for name in dict.fromkeys((START, *settings.compare.arms)):
        changes = {".".join(path): value for path, value in flatten(own.get(name, {}))}
        for key in changes:
            if name == START or key.partition(".")[0] not in _MAY_DIFFER or tuple(key.split(".")) in _BUDGET:
                raise UsageError(
                    f"compare.settings.{name} cannot set {key}: arms share their actor, search, evaluation and "
                    "training budget, and differ in how they splice and train."
                )
            if key == "splice.judge_model" and has_rubric(settings):
                raise UsageError(
                    f"compare.settings.{name} cannot set {key}: that model grades by the rubric, so the arms' scores "
                    "could not be compared."
                )
        arms[name] = load_settings(overrides=presets.get(name, {}) | changes, base=settings.model_dump())
    return arms
