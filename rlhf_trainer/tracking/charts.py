"""Line charts as SVG. Written directly, because importing a plotting library takes longer than a small run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

from rlhf_trainer.tracking.text import printable, shorten

Point = tuple[float, float]

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b")  # colour-blind safe
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 58, 424, 34, 214
_MOST_POINTS = 400
_LARGEST = 1e300  # so that the span of an axis is finite


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[Point]
    colour: str
    held_out: bool = False  # drawn dashed, with dots
    errors: Mapping[float, float] = field(default_factory=dict)  # by x; a bar reaches this far to either side


def run_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


class _Axis:
    """Maps values to pixels, over a range that ends on round numbers."""

    def __init__(self, values: Sequence[float], start: float, end: float, *, whole: bool = False) -> None:
        low, high = (min(max(value, -_LARGEST), _LARGEST) for value in (min(values), max(values)))
        if high - low <= max(1e-5 * max(abs(low), abs(high)), 1e-30):
            margin = 1.0 if whole or abs(high) < 1e-30 else abs(high) / 10
            low, high = low - margin, high + margin
        rough = max((high - low) / 6, 1.0 if whole else 0.0)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        # The slack keeps a KL of -1e-8 from adding a tick below 0.
        self.ticks = [n * gap for n in range(math.floor(low / gap + 1e-3), math.ceil(high / gap - 1e-3) + 1)]
        self._start, self._end = start, end

    def __call__(self, value: float) -> str:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return f"{self._start + min(max(share, 0), 1) * (self._end - self._start):.1f}"


def line_chart(title: str, curves: Sequence[Curve], *, x_label: str = "step", legend: bool = False) -> str:
    """A whole SVG document, which can also stand inside HTML. Each curve needs a point."""
    thinned = [_thin(curve.points) for curve in curves]
    xs, ys = zip(*(point for points in thinned for point in points), strict=True)
    bars = [
        [(a, b - curve.errors[a], b + curve.errors[a]) for a, b in points if a in curve.errors]
        for curve, points in zip(curves, thinned, strict=True)
    ]
    ys += tuple(end for own in bars for _, *ends in own for end in ends)
    x, y = _Axis(xs, _LEFT, _RIGHT, whole=x_label == "step"), _Axis(ys, _BOTTOM, _TOP)
    height = _BOTTOM + 42 + (16 * len(curves) if legend else 0)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" height="{height}" '
        f'role="img" aria-label="{_text(title)}" font-family="system-ui, sans-serif" font-size="11" fill="#444">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="19" font-size="13" font-weight="600" fill="#111">{_text(title)}</text>',
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 33}" text-anchor="middle">{_text(x_label)}</text>',
    ]
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#e4e4e4"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.7g}</text>')
    parts += [f'<text x="{x(tick)}" y="{_BOTTOM + 17}" text-anchor="middle">{tick:.7g}</text>' for tick in x.ticks]
    for row, (curve, points) in enumerate(zip(curves, thinned, strict=True)):
        dashes = ' stroke-dasharray="5 4"' if curve.held_out else ""
        pen = f'fill="none" stroke="{curve.colour}" stroke-width="1.6" stroke-linejoin="round"{dashes}'
        if path := "".join(f"M{x(a)} {y(low)}V{y(high)}" for a, low, high in bars[row]):
            parts.append(f'<path class="errors" d="{path}" stroke="{curve.colour}" stroke-width="4" opacity=".35"/>')
        path = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        parts.append(f'<polyline points="{path}" {pen}><title>{_text(curve.label)}</title></polyline>')
        dots = points if curve.held_out and len(points) <= 50 else points[-1:]
        parts += [f'<circle cx="{x(a)}" cy="{y(b)}" r="2.8" fill="{curve.colour}"/>' for a, b in dots]
        if legend:
            top = _BOTTOM + 46 + 16 * row
            parts.append(f'<path d="M{_LEFT} {top}h23" {pen}/>')
            parts.append(f'<text x="{_LEFT + 30}" y="{top}" dy="4">{_text(curve.label)}</text>')
    return "".join(parts) + "</svg>"


def _thin(points: Sequence[Point]) -> Sequence[Point]:
    """Keeps the ends, and the lowest and highest point of each stretch: averaging would hide a spike."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    heights = [height for _, height in points]
    stretches = [range(start, min(start + size, len(points))) for start in range(0, len(points), size)]
    extremes = {pick(stretch, key=heights.__getitem__) for stretch in stretches for pick in (min, max)}
    return [points[i] for i in sorted(extremes | {0, len(points) - 1})]


def _text(text: str) -> str:
    return escape(printable(shorten(text, 60)))
