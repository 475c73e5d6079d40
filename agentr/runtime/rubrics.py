"""Connects an environment's rubric to the model that grades by it.

That model is `splice.judge_model`, or else the base model. It has a sampler of its own and never an adapter, so
training the actor cannot move the grades, and those of all iterations can be compared.
"""

import logging
from contextlib import AsyncExitStack
from dataclasses import replace

from agentr.chat.messages import Conversation
from agentr.config import EnvironmentsSpec, ModelSpec
from agentr.envs.registry import EnvSpec
from agentr.envs.rubric import Answer, Rubric
from agentr.errors import UsageError
from agentr.files import sanitize
from agentr.runtime.policy import open_policy
from agentr.runtime.roles import checked_judge
from agentr.samplers.backends import check_backend, runs_vllm_engine
from agentr.seeds import derive_seed
from agentr.types import Task

log = logging.getLogger(__name__)


def grader_spec(actor: ModelSpec, judge: ModelSpec | None, name: str) -> ModelSpec:
    """Choose the model that grades by the rubric of the environment `name`."""
    if judge:
        grading = checked_judge(judge)
    elif actor.model:
        grading = actor
        check_backend(grading, adapters=False)
    else:
        raise UsageError(f"envs.{name}.rubric needs a model to grade by it. Set splice.judge_model, or pass --model.")
    if grading.server:
        return grading
    if grading.backend == "vllm" or runs_vllm_engine(actor):
        raise UsageError(
            f"envs.{name}.rubric is graded while the actor plays, and the vllm backend leaves no room for a second "
            "model. Serve the judge (splice.judge_model, judge.backend and judge.server), or serve the actor with "
            "--backend vllm-server."
        )
    return grading.model_copy(update={"backend": "transformers"})


async def with_rubric(spec: EnvSpec, setup: EnvironmentsSpec, stack: AsyncExitStack) -> EnvSpec:
    """Replace the rubric's text with a `Rubric`, if the class takes one. The judge loads at the first grade."""
    text = spec.options.get("rubric")
    if text is None or not spec.traits.takes_rubric:
        return spec
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"envs.{spec.name}.rubric must be text that says what a good episode does.")
    grading = grader_spec(setup.actor, setup.judge, spec.name)
    if not setup.judge:
        log.info("The base model grades by envs.%s.rubric. Set splice.judge_model for a stronger judge.", spec.name)
    judge = await stack.enter_async_context(open_policy(grading))
    await judge.use(None)

    async def ask(request: Conversation) -> Answer | None:
        actor = judge.actor(Task(spec.name, "rubric"))
        said = await actor.complete(request, derive_seed("grade"), setup.judge_max_tokens, temperature=None)
        return None if said is None else Answer(sanitize(said.text), said.cut_short)

    return replace(spec, options={**spec.options, "rubric": Rubric(sanitize(text.strip()), ask)})
