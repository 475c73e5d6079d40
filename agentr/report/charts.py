"""The geometry of line charts. The page's template draws it as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentr.report.figures import Interval

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 348, 10, 152
_INSET = 14  # keeps the first and last points off the frame
_MOST_DOTS = 30


class Point(NamedTuple):
    x: int
    y: float
    interval: Interval | None = None


class Series(NamedTuple):
    name: str
    points: list[Point]

    @property
    def dotted(self) -> bool:
        return len(self.points) <= _MOST_DOTS


def series(name: str, values: Iterable[tuple[int, float | None, Interval | None]]) -> Series:
    return Series(name, [Point(x, y, interval) for x, y, interval in values if y is not None])


def number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    if abs(value) >= 1e7 or 0 < abs(value) < 0.005:
        return f"{value:.1e}"
    if abs(value) >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.2f}"


def rounded(value: float | None) -> str:
    """A count, or the mean of some."""
    return number(None if value is None else round(value))


def tick(value: float) -> str:
    return f"{value / 1000:g}k" if 1e4 <= abs(value) < 1e6 else f"{value:g}"


def estimate(value: float | None, interval: Interval | None) -> str:
    if value is None or not interval:
        return number(value)
    return f"{number(value)} ({interval[0]:.2f} to {interval[1]:.2f})"


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """A few round numbers that span `low` to `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        high = low + max(abs(low), 1)
    rough = high / 4 - low / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * size for size in (1, 2, 5, 10) if power * size >= rough * 0.999)
    if whole:
        step = max(step, 1)
    return [place * step for place in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


@dataclass
class Chart:
    title: str
    note: str
    axis: str
    lines: list[Series]
    share: bool = False  # runs from 0 to 1
    alarms: Sequence[int] = ()  # places on the axis to mark

    def __post_init__(self) -> None:
        self.named = len(self.lines) > 1  # a legend is needed even if only one of them has data
        self.lines = [line for line in self.lines if line.points]
        points = [point for line in self.lines for point in line.points]
        heights = [height for point in points for height in (point.y, *(point.interval or ()))]
        low, high = min([0, *heights]), max([0, *heights])
        self.y_ticks = [0, 0.25, 0.5, 0.75, 1] if self.share and low >= 0 and high <= 1 else ticks(low, high)
        self.places = sorted({point.x for point in points})
        self._first, self._last = min(self.places, default=0), max(self.places, default=0)
        self.x_ticks = [int(x) for x in ticks(self._first, self._last, whole=True) if self._first <= x <= self._last]
        self.alarms = [x for x in self.alarms if self._first <= x <= self._last]

    def __bool__(self) -> bool:
        return bool(self.lines)

    def x(self, place: float, line: int | None = None) -> float:
        """Place a point across the chart. Lines with intervals move a little apart, so that no bar hides another."""
        along = (place - self._first) / (self._last - self._first) if self._last > self._first else 0.5
        shift = 0.0
        if line is not None and self.lines[line].points[0].interval:
            shift = (line - (len(self.lines) - 1) / 2) * min(6, 20 / len(self.lines))
        return round(LEFT + _INSET + along * (RIGHT - LEFT - 2 * _INSET) + shift, 1)

    def y(self, height: float) -> float:
        low, high = self.y_ticks[0], self.y_ticks[-1]
        return round(BOTTOM - (height - low) / (high - low) * (BOTTOM - TOP), 1)

    def path(self, line: int) -> str:
        return " ".join(f"{self.x(point.x, line)},{self.y(point.y)}" for point in self.lines[line].points)

    def table(self) -> list[list[str]]:
        texts = [{point.x: estimate(point.y, point.interval) for point in line.points} for line in self.lines]
        return [[str(place), *(text.get(place, number(None)) for text in texts)] for place in self.places]
