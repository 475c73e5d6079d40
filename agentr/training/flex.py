"""A packed tree through FlexAttention, CUDA's block-sparse kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from agentr.model.attention import Segment, tree_logits

# Below 128 tokens torch would choose its decoding kernel, which fails to compile for many groupings of heads.
_OPTIONS = {"BACKEND": "TRITON"}
_TRIAL_TOKENS = 200  # more than one block


@cache
def _kernel(device_type: str) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if device_type == "cuda" else flex_attention


class FlexLayout:
    """In depth-first order, token i sees token j exactly when i lies between j and the end of j's subtree."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        size = sum(segment.queries for segment in segments)
        ends, depths = np.zeros(size, dtype=np.int64), np.zeros(size, dtype=np.int64)
        for keys, _ in segments:
            ends[keys], depths[keys] = keys[-1], np.arange(len(keys))
        self._ends, self._depths = (torch.from_numpy(array).to(device) for array in (ends, depths))
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        query, key = query.to(value.dtype), key.to(value.dtype)
        kernel = _kernel(query.device.type)
        output: Tensor = kernel(
            query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=True, kernel_options=_OPTIONS
        )
        return output.transpose(1, 2).contiguous()

    def _mask(self, window: int | None) -> BlockMask:
        ends, depths, size = self._ends, self._depths, len(self._ends)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            query, key = query.clamp(max=size - 1), key.clamp(max=size - 1)  # the last block is padded
            visible = (key <= query) & (query <= ends[key])
            return visible & (depths[query] - depths[key] < window) if window else visible

        return create_block_mask(sees, None, None, size, size, device=ends.device)


def backward_failure(model: Any, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot train this model, if so. Large heads may need more shared memory than a card has.

    The model's own probe is short and has no backward pass, so each shape of head that it shows is tried here.
    """
    shapes: set[tuple[int, int, int, int, int | None]] = set()

    class Shapes:
        def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            shapes.add((query.shape[1], key.shape[1], key.shape[-1], value.shape[-1], window))
            return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    device = model.device
    places = torch.arange(4, device=device)
    with torch.no_grad():
        tree_logits(model, places, places, Shapes(), places)
    try:
        layout = FlexLayout([Segment(np.arange(_TRIAL_TOKENS), _TRIAL_TOKENS)], device)
        for heads, key_heads, size, value_size, window in shapes:
            sizes = ((heads, size), (key_heads, size), (key_heads, value_size))
            parts = (torch.ones(1, _TRIAL_TOKENS, *each, dtype=dtype, device=device) for each in sizes)
            query, key, value = (part.requires_grad_().transpose(1, 2) for part in parts)
            layout.attend(query, key, value, size**-0.5, window).sum().backward()
    except Exception as error:  # the compiler's errors are of many kinds
        return f"its backward pass fails with {type(error).__name__}: {str(error)[:200]}"
    return None
