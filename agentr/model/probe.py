"""Try tree attention on a model before trusting it: a model that ignores the mask raises no error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from agentr.model.attention import TREE_ATTENTION, Layout, LayoutMaker, Segment, UnsupportedAttention, tree_logits
from agentr.model.blocks import BlockLayout
from agentr.model.families import language_prefix

_SHARED, _BRANCH = 4, 6
_CHECKED_WEIGHTS = 32  # the last ones that are trained, so that the backward pass stops after a few layers


def enable_tree_attention(
    model: Any, make_layout: LayoutMaker = BlockLayout, *, gradients_in: torch.dtype | None = None
) -> str | None:
    """Switch the model to tree attention. If it does not fit, leave the model as it was and return the reason.

    With `gradients_in`, a training pass in that dtype must also give the gradients that transformers gives.
    """
    own_attention, training = model.config._attn_implementation, model.training
    model.eval()
    try:
        _check_config(model.config.get_text_config())
        fork = _Fork(model, make_layout)
        _check_outputs(model, fork)
        if gradients_in is not None:
            _check_gradients(model, fork, gradients_in)
    except Exception as error:  # unknown architectures fail in unknown ways, and each means the same
        model.set_attn_implementation(own_attention)
        if isinstance(error, UnsupportedAttention):
            return str(error)
        return f"it raises {type(error).__name__}: {str(error)[:200]}"
    finally:
        model.train(training)
    return None


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding in `dtype` can explain."""
    return 1e-3 if dtype == torch.float32 else 0.2


class _Fork:
    """A prefix with two branches. It gives the second branch's logits, and notes each layer's sliding window."""

    def __init__(self, model: Any, make_layout: LayoutMaker) -> None:
        self._model = model
        self._own_attention = model.config._attn_implementation
        length, total = _SHARED + _BRANCH, _SHARED + 2 * _BRANCH
        second = np.r_[0:_SHARED, length:total]
        self._layout: Layout = make_layout([Segment(np.arange(length), length), Segment(second, _BRANCH)], model.device)
        self._second = torch.from_numpy(second).to(model.device)
        self._depths = torch.from_numpy(np.r_[0:length, _SHARED:length]).to(model.device)
        self.tokens = (torch.arange(total, device=model.device) * 37 + 301) % model.config.get_text_config().vocab_size
        self.windows: list[int | None] = []

    def as_row(self) -> Tensor:
        self._model.set_attn_implementation(self._own_attention)
        logits: Tensor = self._model(input_ids=self.tokens[self._second][None], use_cache=False).logits
        return logits[0, _SHARED:].float()

    def as_tree(self) -> Tensor:
        self._model.set_attn_implementation(TREE_ATTENTION)
        return tree_logits(self._model, self.tokens, self._depths, self, self._second[_SHARED:])[:_BRANCH].float()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.windows.append(window)
        return self._layout.attend(query, key, value, scale, window)


def _check_config(config: Any) -> None:
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others:
        raise UnsupportedAttention(f"it has {min(others)} layers")
    rope = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise UnsupportedAttention("its positions are scaled by the longest sequence in a batch")


@torch.no_grad()
def _check_outputs(model: Any, fork: _Fork) -> None:
    """Require the plain model's output in the second branch, whatever the first branch holds."""
    config = model.config.get_text_config()
    expected = fork.as_row()
    found = fork.as_tree()
    if len(fork.windows) < config.num_hidden_layers:
        raise UnsupportedAttention("some of its layers ignore the attention mask")
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if windowed and getattr(config, "sliding_window", None) and not any(fork.windows):
        raise UnsupportedAttention("it does not tell the attention function its sliding window")

    first_branch = slice(_SHARED, _SHARED + _BRANCH)
    fork.tokens[first_branch] = fork.tokens[first_branch].flip(0)
    allowed = tolerance(model.dtype) * expected.std()
    if not (fork.as_tree() - found).abs().mean() <= allowed / 4:
        raise UnsupportedAttention("one branch of a tree leaks into another")
    if not (found - expected).abs().mean() <= allowed:
        raise UnsupportedAttention("its output on a tree differs from its plain output")


@torch.enable_grad()
def _check_gradients(model: Any, fork: _Fork, dtype: torch.dtype) -> None:
    prefix = language_prefix(model)
    trained = [weight for name, weight in model.named_parameters() if weight.requires_grad and name.startswith(prefix)]
    weights = trained[-_CHECKED_WEIGHTS:]

    def gradients(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = cross_entropy(forward(), fork.tokens[:_BRANCH])
        return torch.autograd.grad(loss, weights, materialize_grads=True)

    with _zeros_filled(weights):
        expected = gradients(fork.as_row)
        found = gradients(fork.as_tree)
    sizes = torch.stack([gradient.norm() for gradient in expected])
    errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found, expected, strict=True)])
    # A gradient that is all but zero is mostly rounding, so each is allowed a share of the usual size too.
    if not (errors <= tolerance(dtype) * (sizes + sizes.mean() / 4)).all():
        raise UnsupportedAttention("its gradients on a tree differ from its plain gradients")


@contextmanager
def _zeros_filled(weights: list[Tensor]) -> Iterator[None]:
    """Fill the weights that are zero for a while: half of a new adapter is, which would hide faults in the rest."""
    zeros = [weight.detach() for weight in weights if not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(torch.randn(weight.shape, generator=generator) / 100)
        yield
    finally:
        for weight in zeros:
            weight.zero_()
