"""A packed tree through FlexAttention, CUDA's block-sparse kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from agentr.model.attention import Segment, tree_logits

# Below 128 tokens torch would choose its decoding kernel, which fails to compile for many groupings of heads.
_OPTIONS = {"BACKEND": "TRITON"}
_BLOCK = 128
_LEAST_BLOCKS = 3  # a size of 1 gets a compilation of its own, and so does one that equals a head's size
_COMPILATIONS = 64  # two for each shape of head, dtype and layer without gradients; Dynamo would allow 8


@cache
def _kernel(device_type: str) -> Callable[..., Any]:
    if device_type != "cuda":
        return flex_attention
    # With `fullgraph`, passing the limit is an error. Without it, the whole score matrix would be built in silence.
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    limited: Callable[..., Any] = torch._dynamo.config.patch(recompile_limit=_COMPILATIONS)(compiled)
    return limited


class FlexLayout:
    """In depth-first order, token i sees token j exactly when i lies between j and the end of j's subtree.

    Every tree is padded to whole blocks, and every window takes the same mask function, so that they share a kernel.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._tokens = sum(segment.queries for segment in segments)
        size = _BLOCK * max(_LEAST_BLOCKS, -(-self._tokens // _BLOCK))
        ends, depths = np.arange(size, dtype=np.int32), np.zeros(size, dtype=np.int32)  # padding sees only itself
        for keys, _ in segments:
            ends[keys] = keys[-1]
            depths[keys] = np.arange(len(keys))
        self._ends = torch.from_numpy(ends).to(device)
        self._depths = torch.from_numpy(depths).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self.block_mask(window)
        padding = (0, 0, 0, len(self._ends) - self._tokens)
        parts = [pad(part.to(value.dtype), padding).contiguous() for part in (query, key, value)]
        kernel, mask = _kernel(query.device.type), self._masks[window]
        with torch.autocast(query.device.type, enabled=False):  # or each of its states would be compiled
            output: Tensor = kernel(*parts, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=_OPTIONS)
        return output[:, :, : self._tokens].transpose(1, 2).contiguous()

    def block_mask(self, window: int | None) -> BlockMask:
        """Classify pairs of blocks by their bounds. `create_block_mask` would test every pair of tokens."""
        ends, depths = self._ends, self._depths
        horizons = depths + (window or len(depths))  # the least depth from which a key is out of sight

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query <= ends[key]) & (depths[query] < horizons[key])

        # Rows are blocks of queries, and columns are blocks of keys.
        starts = torch.arange(0, len(ends), _BLOCK, device=ends.device)
        first, last = starts[:, None], starts[:, None] + _BLOCK - 1
        end, depth, horizon = (each.view(-1, _BLOCK).aminmax(dim=1) for each in (ends, depths, horizons))
        some = (starts <= first) & (first <= end.max) & (depth.min[:, None] < horizon.max)
        full = (starts < first) & (last <= end.min) & (depth.max[:, None] < horizon.min)
        return BlockMask.from_kv_blocks(*_listed(some & ~full), *_listed(full), _BLOCK, sees)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's count of chosen blocks, and its columns with the chosen ones first."""
    chosen = chosen[None, None].int()
    return chosen.sum(dim=-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()


def backward_failure(model: Any, dtype: torch.dtype) -> str | None:
    """Say why the kernels cannot train this model, if so. Large heads may need more shared memory than a card has.

    The model's own probe has no backward pass, so each shape of head that it shows is tried here.
    """
    kinds: set[tuple[tuple[torch.Size, ...], float]] = set()

    class Recorder:
        def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            kinds.add(((query.shape, key.shape, value.shape), scale))
            return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    places = torch.arange(4, device=model.device)
    with torch.no_grad():
        tree_logits(model, places, places, Recorder(), places)
    try:
        layout = FlexLayout([Segment(np.arange(len(places)), len(places))], model.device)
        for shapes, scale in kinds:
            query, key, value = (places.new_ones(shape, dtype=dtype, requires_grad=True) for shape in shapes)
            layout.attend(query, key, value, scale, None).sum().backward()
    except Exception as error:  # the compiler's errors are of many kinds
        return f"its backward pass fails with {type(error).__name__}: {str(error)[:200]}"
    return None
