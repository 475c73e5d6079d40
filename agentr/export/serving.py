"""The commands that serve an exported model so that an agent receives what it received in training.

The flags and the parsers' names are those of vLLM 0.32.0. The parsers follow from the model's chat template.
"""

import logging
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentr.chat.calls import BARE, STANDARD, FieldSyntax, JsonSyntax, to_json
from agentr.chat.markup import GEMMA, HARMONY, MISTRAL
from agentr.chat.reasoning import markup_of, will_reason
from agentr.chat.template import ChatTemplate
from agentr.errors import UsageError
from agentr.export import markdown
from agentr.export.provenance import public_name
from agentr.export.request import Request
from agentr.export.trainee import Trainee
from agentr.model.source import adapter_config
from agentr.samplers.vllm.adapter import LORA_RANKS, lora_rank
from agentr.store.secrets import without_secrets

log = logging.getLogger(__name__)
NAME = "agent"  # by which requests ask for it
_SLOTS = 4  # llama-server divides its context among them
_PARSERS = {GEMMA: ("gemma4", "gemma4"), HARMONY: ("openai_gptoss", "openai"), MISTRAL: ("mistral", "mistral")}
_PLAIN_WORD = re.compile(r"[A-Za-z_-]{1,15}")
_LEFT_OUT = "..."
Flags = list[tuple[object, ...]]


def public_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the template's arguments for a card. Text could be a path or a key, so only a word like `low` stays."""

    def is_public(value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, str) and bool(_PLAIN_WORD.fullmatch(value)))

    return {name: value if is_public(value) else _LEFT_OUT for name, value in without_secrets(arguments).items()}


def serving_notes(request: Request, trainee: Trainee, adapter: Path) -> list[str]:
    """Write the card's section on serving."""
    try:
        template = trainee.template
    except UsageError as error:
        log.warning("The card has no serving command, which follows from the model's chat template. %s", error)
        return []
    arguments = public_arguments(trainee.spec.sampling.template)
    blocks = ["## Serving", f"Run this in the folder of this card. Requests then name the model `{NAME}`."]
    if request.format == "adapter" and _rank(adapter) > LORA_RANKS[-1]:
        return ["## Serving", "vLLM serves no adapter of this rank. Export it with `--format merged`."]
    blocks.append(_block(_vllm(request, trainee, adapter, arguments)))
    if trainee.takes_tools and template.call_syntax and not _call_parser(template):
        blocks.append("Add `--enable-auto-tool-choice` and the `--tool-call-parser` of this model's family.")
    if will_reason(template) and not _reasoning_parser(template):
        blocks.append("Add the `--reasoning-parser` of this model's family, or replies will hold their reasoning.")
    if will_reason(template) and template.reasoning_end == "</think>":
        blocks.append("vLLM keeps the line breaks after the reasoning in `content`. Strip them, as training did.")
    if request.format == "merged":
        convert = f"python path/to/llama.cpp/convert_hf_to_gguf.py . --outfile {NAME}.gguf --outtype f16"
        blocks += ["Or with llama.cpp:", markdown.code(convert, "sh"), _block(_llama_server(trainee, arguments))]
    if _LEFT_OUT in arguments.values():
        blocks.append(
            f"Replace each `{_LEFT_OUT}` by the run's own value in `sampling.template`, which may be private."
        )
    return blocks


def _vllm(request: Request, trainee: Trainee, adapter: Path, arguments: dict[str, Any]) -> Flags:
    template, engine = trainee.template, trainee.spec.engine
    flags: Flags = [("vllm", "serve", ".", "--served-model-name", NAME)]
    if request.format == "adapter":
        flags = [
            ("vllm", "serve", public_name(trainee.spec.model)),
            ("--enable-lora", "--lora-modules", f"{NAME}=.", "--max-lora-rank", lora_rank(_rank(adapter))),
        ]
    flags.append(("--host", "127.0.0.1", "--max-model-len", trainee.text.context))  # or anyone could reach it
    if engine.tokenizer and request.format == "adapter":
        flags.append(("--tokenizer", public_name(engine.tokenizer)))
    if markup_of(template) is MISTRAL:  # Mistral's own tokenizer would write another prompt
        flags.append(("--tokenizer-mode", "hf"))
    if not will_reason(template):  # training knew no repetition penalty; a reasoning model is scored with its own
        flags.append(("--generation-config", "vllm"))
    if parser := _reasoning_parser(template):
        flags.append(("--reasoning-parser", parser))
    if trainee.takes_tools and (parser := _call_parser(template)):
        flags.append(("--enable-auto-tool-choice", "--tool-call-parser", parser))
    if arguments:
        flags.append(("--default-chat-template-kwargs", to_json(arguments)))
    return flags


def _llama_server(trainee: Trainee, arguments: dict[str, Any]) -> Flags:
    flags: Flags = [
        ("llama-server", "--model", f"{NAME}.gguf", "--alias", NAME, "--jinja"),
        ("--parallel", _SLOTS, "--ctx-size", _SLOTS * trainee.text.context),
    ]
    if not will_reason(trainee.template):  # its own defaults narrow the choice of tokens
        flags.append(("--temp", 1, "--top-k", 0, "--top-p", 1, "--min-p", 0))
    if arguments:
        flags.append(("--chat-template-kwargs", to_json(arguments)))
    return flags


def _rank(adapter: Path) -> int:
    config = adapter_config(adapter)
    return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))


def _reasoning_parser(template: ChatTemplate) -> str | None:
    """Those for `<think>` take a reply without the tags for reasoning, so a model that writes none gets no parser."""
    markup = markup_of(template)
    if markup:
        return _PARSERS[markup][0] if template.thinks else None
    if not will_reason(template) or template.reasoning_end != "</think>":
        return None
    if _call_parser(template) == "glm47":
        return "glm47"
    return "qwen3" if template.terminator == "<|im_end|>" else "deepseek_r1"


def _call_parser(template: ChatTemplate) -> str | None:
    markup, syntax = markup_of(template), template.call_syntax
    if markup:
        return _PARSERS[markup][1]
    if isinstance(syntax, JsonSyntax):
        return {STANDARD.before.strip(): "hermes", BARE.before: "llama3_json"}.get(syntax.before.strip())
    if isinstance(syntax, FieldSyntax) and "<tool_call>" in syntax.head:
        if "<function=" in syntax.head:
            return "qwen3_coder"
        if "<arg_key>" in syntax.first_key:
            return "glm47"
    return None


def _block(flags: Flags) -> str:
    return markdown.code(" \\\n  ".join(shlex.join(map(str, line)) for line in flags), "sh")
