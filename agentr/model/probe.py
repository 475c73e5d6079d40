"""Try tree attention on a model before trusting it: a model that ignores the mask raises no error."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentr.model.attention import TREE_ATTENTION, Layout, Segment, UnsupportedAttention, tree_logits
from agentr.model.blocks import BlockLayout

LayoutMaker = Callable[[Sequence[Segment], torch.device], Layout]
_SHARED, _BRANCH = 4, 6


class _Watched:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.windows: list[int | None] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.windows.append(window)
        return self.layout.attend(query, key, value, scale, window)


def enable_tree_attention(model: Any, make_layout: LayoutMaker = BlockLayout) -> str | None:
    """Switch the model to tree attention. If it does not fit, leave the model as it was and return the reason."""
    plain, training = model.config._attn_implementation, model.training
    model.eval()
    try:
        with torch.no_grad():
            _check_config(model.config.get_text_config())
            _check_outputs(model, make_layout)
    except Exception as error:  # unknown architectures fail in unknown ways, and each means the same
        model.set_attn_implementation(plain)
        return str(error) if isinstance(error, UnsupportedAttention) else f"{type(error).__name__}: {str(error)[:200]}"
    finally:
        model.train(training)
    return None


def _check_config(config: Any) -> None:
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedAttention(f"it has {min(others)} layers")
    rope = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise UnsupportedAttention("its positions are scaled by the longest sequence in a batch")


def _check_outputs(model: Any, make_layout: LayoutMaker) -> None:
    """The second branch of a fork must get the plain model's output, whatever the first branch holds."""
    config, device = model.config.get_text_config(), model.device
    length, total = _SHARED + _BRANCH, _SHARED + 2 * _BRANCH
    tokens = (torch.arange(total, device=device) * 37 + 301) % config.vocab_size
    second = np.r_[0:_SHARED, length:total]
    places = torch.from_numpy(second).to(device)
    expected = model(input_ids=tokens[places][None], use_cache=False).logits[0, _SHARED:].float()

    model.set_attn_implementation(TREE_ATTENTION)
    layout = _Watched(make_layout([Segment(np.arange(length), length), Segment(second, _BRANCH)], device))
    depths = torch.from_numpy(np.r_[0:length, _SHARED:length]).to(device)
    packed = tree_logits(model, tokens, depths, layout, places[_SHARED:])[:_BRANCH].float()
    if len(layout.windows) < config.num_hidden_layers:
        raise UnsupportedAttention("some of its layers ignore the attention mask")
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if windowed and getattr(config, "sliding_window", None) and not any(layout.windows):
        raise UnsupportedAttention("it does not tell the attention function its sliding window")

    tokens[_SHARED:length] = tokens[_SHARED:length].flip(0)
    disturbed = tree_logits(model, tokens, depths, layout, places[_SHARED:])[:_BRANCH].float()
    tolerance = expected.std() * (1e-3 if model.dtype == torch.float32 else 0.2)
    if not (disturbed - packed).abs().mean() <= tolerance / 4:
        raise UnsupportedAttention("one branch of a tree leaks into another")
    if not (packed - expected).abs().mean() <= tolerance:
        raise UnsupportedAttention("its output on a tree differs from its plain output")
