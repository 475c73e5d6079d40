"""Refuse a judge, a teacher or a guide that cannot do its job, before any work."""

from collections.abc import Mapping

from agentr.config import ModelSpec
from agentr.config.specs import SpliceSpec
from agentr.envs.contract import Hooks
from agentr.envs.pool import EnvPool
from agentr.errors import UsageError
from agentr.samplers.backends import check_backend


def checked_judge(judge: ModelSpec) -> ModelSpec:
    return _checked(judge, "splice.judge_model, with judge.backend and judge.server")


def check_judge(spec: SpliceSpec) -> None:
    if spec.judge is None:
        return
    if spec.splice.judge not in ("measured", "actor"):
        raise UsageError(f"splice.judge_model is asked only with --judge measured or actor, not {spec.splice.judge}.")
    checked_judge(spec.judge)


def checked_teacher(teacher: ModelSpec | None) -> ModelSpec:
    if teacher is None:
        raise UsageError("A teacher is asked for, but none is named. Set teacher.model.")
    return _checked(teacher, "teacher.model, with teacher.backend and teacher.server")


def _checked(spec: ModelSpec, chosen_by: str) -> ModelSpec:
    try:
        check_backend(spec, adapters=False)
    except UsageError as error:
        raise UsageError(f"For {chosen_by}: {error}") from None
    return spec


def check_guide(pools: Mapping[str, EnvPool], spec: SpliceSpec) -> None:
    """Refuse a guide that cannot play."""
    guide = spec.guide
    if guide.source != "none" and spec.splice.replay == "off":
        raise UsageError(
            f"guide.source={guide.source} plays in the environment, so it needs --replay verify or repair."
        )
    if guide.source == "teacher":
        checked_teacher(spec.teacher)
    if guide.source == "expert" and not any(pool.offers(Hooks.expert) for pool in pools.values()):
        raise UsageError(
            f"guide.source=expert needs an expert() method, which {', '.join(pools)} lacks. "
            "Add one, or let a stronger model guide: guide.source=teacher."
        )
