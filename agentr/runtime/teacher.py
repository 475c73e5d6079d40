"""The stronger model that guides the actor, or writes its warm start."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from agentr.config import Settings
from agentr.config.method import JudgeEngine, Teacher
from agentr.envs.pool import EnvPool
from agentr.errors import UsageError
from agentr.runtime.policy import Policy, open_policy
from agentr.samplers.backends import check_backend
from agentr.store.tool_protocol import with_protocol


def other_model_settings(settings: Settings, model: str, where: JudgeEngine | Teacher, named: str) -> Settings:
    """The settings under which a model other than the actor is sampled. `named` says which settings chose it."""
    engine = settings.engine.model_copy(update={"api_key_env": where.api_key_env, "tokenizer": None, "int8": False})
    sampling = settings.sampling.model_copy(update={"template": {}})  # those arguments are for the actor's template
    changes = {"model": model, "adapter": None, "engine": engine, "sampling": sampling}
    other = settings.model_copy(update=changes | {"backend": where.backend, "server": where.server})
    if settings.sampling.tools == "native":  # that was said of the actor
        other = with_protocol(other, "auto")
    try:
        check_backend(other.actor, adapters=False)
    except UsageError as error:
        raise UsageError(f"For {named}: {error}") from None
    return other


def teacher_settings(settings: Settings) -> Settings:
    if not settings.teacher.model:
        raise UsageError("A teacher is asked for, but none is named. Set teacher.model.")
    named = "teacher.model, with teacher.backend and teacher.server"
    return other_model_settings(settings, settings.teacher.model, settings.teacher, named)


def check_guide(pools: Mapping[str, EnvPool], settings: Settings) -> None:
    """Refuse a guide that cannot play, before any search."""
    source = settings.guide.source
    if source != "none" and settings.splice.replay == "off":
        raise UsageError(f"guide.source={source} plays in the environment, so it needs --replay verify or repair.")
    if source == "teacher":
        teacher_settings(settings)
    if source == "expert" and not any(pool.offers("expert") for pool in pools.values()):
        raise UsageError(
            f"guide.source=expert needs an expert() method, which {', '.join(pools)} lacks. "
            "Add one, or let a stronger model guide: guide.source=teacher."
        )


@asynccontextmanager
async def open_teacher(settings: Settings, actor: Policy, *, wanted: bool) -> AsyncIterator[Policy | None]:
    """The teacher, if it is `wanted`. One that runs on this machine gets the actor's memory."""
    if not wanted:
        yield None
        return
    teaching = teacher_settings(settings)
    if not teaching.server:
        await actor.release()
    async with open_policy(teaching, actor.today) as teacher:
        await teacher.use(None)
        yield teacher
