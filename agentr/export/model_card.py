"""The README.md of an exported adapter or model. It states only what the run's folder shows."""

from dataclasses import replace

from agentr.chat.calls import to_json
from agentr.chat.text_protocol import with_protocol
from agentr.chat.turns import REFLECTION_ANSWER
from agentr.export import markdown
from agentr.export.provenance import how_made, hub_id, public_name, terms
from agentr.export.request import Request
from agentr.export.selection import Source
from agentr.export.serving import public_arguments, serving_notes
from agentr.export.trainee import Trainee
from agentr.model.source import holds_all_weights
from agentr.store.origin import origin_of
from agentr.store.prompts import Prompt, evaluated_prompts, read_prompts
from agentr.store.results import read_headline_scores
from agentr.store.rl import RlStep
from agentr.store.run import Iteration
from agentr.wording import amount

_PROMPTS_SHOWN = 3
_BLOCK_CHARACTERS = 100_000
_TRAINED_ON = {
    "search": "The searched trajectories and verdicts that it learnt from are model-generated and unchecked.",
    "trees": "It learnt from search trees that were imported from another tool.",
    "logs": "It learnt from logged episodes, which were not replayed.",
    "file": "It was trained on rows from a file or a dataset, with no search.",
    "rl": "It was trained by online reinforcement learning, on its own episodes.",
}
_WARM_START = "This is the warm start, trained on demonstrations before any search."
_NATIVE = "Send these as the request's `tools`. The model writes its calls in the syntax of its chat template."
_AS_TEXT = (
    "The tools are part of this prompt, so send no `tools` with a request. Read each call from the `<tool_call>` tags "
    "in a reply, and send its result as a user message between `<tool_response>` and `</tool_response>` lines."
)


def model_card(request: Request, trainee: Trainee, chosen: Iteration, advice: str) -> str:
    (source,), model = trainee.sources, trainee.spec.model
    base, origin = hub_id(model), origin_of(source.run, source.record)
    tags = ["agent-r"]
    if origin in ("search", "trees") and chosen.number > 0:
        tags.append("self-reflection")
    title, library, relation, what = "model", "transformers", "finetune", "A full fine-tune of"
    if not holds_all_weights(chosen.adapter):
        tags.append("lora")
        what = "A LoRA adapter merged into"
    if request.format == "adapter":
        title, library, relation, what = "adapter", "peft", "adapter", "A LoRA adapter for"
    metadata = {
        "library_name": library,
        "base_model": base,
        "base_model_relation": base and relation,
        "pipeline_tag": "text-generation",
        "license": request.license,
        "tags": tags,
    }
    earlier = [one for one in source.run.iterations() if one.number < chosen.number]
    history = replace(source, iterations=[*earlier, chosen])
    stage = f"RL step {chosen.step}" if isinstance(chosen, RlStep) else f"iteration {chosen.number}"
    return markdown.page(
        metadata,
        [
            f"# Agent-R {title}",
            f"{what} {markdown.text(public_name(model))}, from {stage} of an Agent-R run. "
            f"{_TRAINED_ON[origin] if chosen.number else _WARM_START} The base model's terms apply.",
            "## Loading",
            markdown.code(advice, "python"),
            *serving_notes(request, trainee, chosen.adapter),
            "## Prompt and tools",
            *_prompts(chosen, trainee),
            *_scores(history),
            *how_made([history], training=True),
            *terms([source], source.record.credits),
        ],
    )


def _prompts(chosen: Iteration, trainee: Trainee) -> list[str]:
    trained = read_prompts(chosen)
    stored = trained or evaluated_prompts(chosen)
    if stored is None or not stored.prompts:
        return ["The run did not record them."]
    shown = stored.prompts[:_PROMPTS_SHOWN]
    where = "training rows" if trained else "evaluation episodes"
    blocks = [f"Prompt the model as it was prompted in this iteration's {where}."]
    if stored.distinct > 1:
        blocks[0] += f" They have {stored.distinct:,} different prompts, and the {len(shown)} most common follow."
    for number, prompt in enumerate(shown, 1):
        if stored.distinct > 1:
            blocks.append(f"### Prompt {number}, of {amount(prompt.rows, 'row')}")
        blocks += _prompt(prompt, trainee)
    arguments = trainee.sources[0].record.settings.sampling.template
    if arguments:
        public = public_arguments(arguments)
        blocks += ["The chat template had these arguments (`chat_template_kwargs`):", _block(to_json(public), "json")]
    if stored.reflection_turn:
        blocks += [
            "After a mistake, the model may reflect in a turn of its own, like this one. Your loop must run nothing "
            f"for it, and answer `{REFLECTION_ANSWER}`",
            _block(stored.reflection_turn, "text"),
        ]
    return blocks


def _prompt(prompt: Prompt, trainee: Trainee) -> list[str]:
    if prompt.tools and not trainee.takes_tools:
        return ["System prompt:", _block(with_protocol(prompt.system, prompt.tools).content, "text"), _AS_TEXT]
    blocks = ["There was no system prompt."]
    if prompt.system:
        blocks = ["System prompt:", _block(prompt.system, "text")]
    if prompt.tools:
        listed = ",\n".join(map(to_json, prompt.tools))
        blocks += ["Tools:", _block(f"[\n{listed}\n]", "json"), _NATIVE]
    return blocks


def _block(text: str, language: str) -> str:
    block = markdown.code(text[:_BLOCK_CHARACTERS], language)
    if len(text) > _BLOCK_CHARACTERS:
        block += f"\n\n{len(text) - _BLOCK_CHARACTERS:,} more characters are left out here."
    return block


def _scores(source: Source) -> list[str]:
    rows = []
    for iteration in source.iterations:
        if iteration.evaluation.exists():
            scores = read_headline_scores(iteration)
            figures = (scores.score, scores.recovery, scores.tasks)
            rows.append((iteration.number, *("" if figure is None else round(figure, 3) for figure in figures)))
    if not rows:
        return []
    return [
        "## Evaluation",
        f"Score is the mean outcome, from 0 to 1, on the {source.record.settings.eval.split} split. "
        "Recovery is that mean when play goes on from mistakes: two planted wrong steps, or for an agent's own "
        "program the starting model's failures.",
        markdown.table(("Iteration", "Score", "Recovery", "Tasks"), rows),
    ]
