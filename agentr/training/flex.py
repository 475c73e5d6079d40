"""A packed tree through FlexAttention, CUDA's block-sparse kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from agentr.model.attention import Segment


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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        query, key = query.to(value.dtype), key.to(value.dtype)
        kernel = _kernel(query.device.type)
        output: Tensor = kernel(query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous()

    def _mask(self, window: int | None) -> BlockMask:
        ends, depths, size = self._ends, self._depths, len(self._ends)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            query, key = query.clamp(max=size - 1), key.clamp(max=size - 1)  # the last block is padded
            visible = (key <= query) & (query <= ends[key])
            return visible & (depths[query] - depths[key] < window) if window else visible

        return create_block_mask(sees, None, None, size, size, device=ends.device)
