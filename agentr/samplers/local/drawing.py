"""A request in progress, and drawing its tokens from its own seed."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from agentr.errors import BackendError

if TYPE_CHECKING:
    from agentr.samplers.local.constraint import SchemaConstraint

# Temperature, top-p, top-k, and a number for any constraint. Jobs of one style share a distribution at one place.
Style = tuple[float, ...]
_GROUP = 128
_CHUNK_ROWS = {"cpu": 16}  # a few rows at a time stay in its cache
_ACCELERATOR_CHUNK_ROWS = 256


class Draw(NamedTuple):
    """A token, and the range of the uniform number that selects it."""

    token: int
    logprob: float
    low: float
    high: float


@dataclass(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int
    style: Style
    seed: int
    stops: Callable[[list[int]], bool]
    constraint: "SchemaConstraint | None" = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    def __post_init__(self) -> None:
        self._rng = random.Random(self.seed)
        self._roll()

    def _roll(self) -> None:
        self.uniform = self._rng.getrandbits(24) / 2**24  # exact in float32

    def accept(self, draw: Draw) -> None:
        if self.constraint:
            self.constraint.accept(draw.token)
        self.ids.append(draw.token)
        self.logprobs.append(draw.logprob)
        self.finished |= len(self.ids) == self.max_tokens or self.stops(self.ids)
        self._roll()


def draw_tokens(logits: Tensor, wanted: Sequence[tuple[int, Job]]) -> dict[Job, Draw]:
    """Draw a token for each job from its row of `logits`. Jobs at one row share the work."""
    by_style: dict[Style, dict[int, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for row, job in wanted:
        by_style[job.style][row].append(job)
    draws: dict[Job, Draw] = {}
    step = _CHUNK_ROWS.get(logits.device.type, _ACCELERATOR_CHUNK_ROWS)
    for style, by_row in by_style.items():
        rows = list(by_row)
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            in_order = chunk == list(range(chunk[0], chunk[-1] + 1))  # a slice needs no copy
            part = logits[chunk[0] : chunk[-1] + 1] if in_order else logits[chunk]
            draws |= _draw(part.float(), style, [by_row[row] for row in chunk])
    return draws


def _draw(logits: Tensor, style: Style, jobs: list[list[Job]]) -> dict[Job, Draw]:
    temperature, top_p, top_k, *constrained = style
    if constrained:
        constraints = (row[0].constraint for row in jobs)
        logits = torch.stack([own.masked(row) if own else row for own, row in zip(constraints, logits, strict=True)])
    width = max(map(len, jobs))
    if temperature not in (0, 1):
        logits = logits / temperature
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(int(top_k)).values[:, -1:], -torch.inf)
    probabilities = torch.softmax(logits, dim=-1)
    if probabilities[:, 0].isnan().any():
        raise BackendError("The model's output is not finite. Try engine.dtype=float32, or a lower learning rate.")
    if temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True).expand(-1, width)
        chance = probabilities.gather(1, tokens)
        low, high = torch.zeros_like(chance), torch.ones_like(chance)
    else:
        if top_p < 1:
            ranked, order = probabilities.sort(dim=-1, descending=True)
            probabilities.scatter_(1, order, ranked.masked_fill(ranked.cumsum(dim=-1) - ranked >= top_p, 0))
        uniforms = logits.new_tensor([[job.uniform for job in row] + [0.0] * (width - len(row)) for row in jobs])
        tokens, chance, low, high = _invert(probabilities, uniforms)
    table = zip(jobs, tokens.tolist(), chance.log().tolist(), low.tolist(), high.tolist(), strict=True)
    return {job: Draw(*fields) for row in table for job, *fields in zip(*row, strict=False)}


def _invert(probabilities: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Find the token that each uniform number selects, its chance, and the range of the numbers that select it.

    A group of tokens is found first, since a running sum over the whole vocabulary takes longer than the softmax.
    """
    rows, vocabulary = probabilities.shape
    if vocabulary % _GROUP:
        probabilities = pad(probabilities, (0, -vocabulary % _GROUP))
    groups = probabilities.view(rows, -1, _GROUP)
    outer = pad(groups.sum(dim=-1).cumsum(dim=-1), (1, 0))
    mass = outer[:, -1:].clone()
    outer /= mass
    group = torch.searchsorted(outer, uniforms, right=True) - 1
    start, end = outer.gather(1, group)[..., None], outer.gather(1, group + 1)[..., None]
    members = groups[torch.arange(rows, device=group.device)[:, None], group]
    inner = pad(members.cumsum(dim=-1), (1, 0))
    inner = torch.lerp(start, end, inner / inner[..., -1:])  # exact at both ends, so that the ranges leave no gap
    member = torch.searchsorted(inner, uniforms[..., None], right=True) - 1
    low, high = inner.gather(2, member)[..., 0], inner.gather(2, member + 1)[..., 0]
    return group * _GROUP + member[..., 0], members.gather(2, member)[..., 0] / mass, low, high
