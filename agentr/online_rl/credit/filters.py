"""Which groups are trained on, by the spread of their raw rewards."""

from collections.abc import Sequence

_SLACK = 0.01  # RAGEN-2's
_ROUNDING = 1e-9


def kept_groups(spreads: Sequence[float], fraction: float = 1.0, top_p: float | None = None) -> list[int]:
    """The top `fraction` (at least one), or the fewest that hold `top_p` of all spread, which may be none."""
    ranked = sorted(range(len(spreads)), key=lambda index: -spreads[index])
    if top_p is None:
        return sorted(ranked[: max(1, int(fraction * len(spreads) + _ROUNDING))])
    kept: list[int] = []
    wanted, held = top_p * sum(spreads) - _SLACK, 0.0
    for index in ranked:
        if spreads[index] == 0 or (kept and held >= wanted):
            break
        kept.append(index)
        held += spreads[index]
    return sorted(kept)
