"""KL divergence against file size, as SVG. It needs no plotting library."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, WIDTH - 30, 50, HEIGHT - 56  # of the plot
_CHARACTER, _LINE = 8, 14  # about the width and the height of a label's characters
_INK, _GRID, _BLUE = "#222", "#e2e2e2", "#2563a8"

Box = tuple[float, float, float, float]  # left, top, right, bottom


class Point(NamedTuple):
    label: str
    size: int  # in bytes
    divergence: float  # above zero
    error: float


def svg(title: str, points: Sequence[Point]) -> str:
    """The line joins the files that no smaller one beats."""
    points = sorted(points, key=lambda point: (point.size, point.divergence))
    unit, factor = ("GB", 1e9) if points[-1].size >= 2e9 else ("MB", 1e6)
    x_ticks = _linear_ticks(points[0].size / factor, points[-1].size / factor)
    bars = [
        (max(point.divergence - point.error, point.divergence / 2), point.divergence + point.error) for point in points
    ]
    y_ticks = _logarithmic_ticks(min(low for low, _ in bars) / 1.1, max(high for _, high in bars) * 1.1)

    def x(size: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (size - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log(value / y_ticks[0], y_ticks[-1] / y_ticks[0]), 1)

    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    shapes.append(_text(_LEFT, 28, title[:60], 'font-size="16" font-weight="bold"'))
    for tick in x_ticks:
        shapes.append(_line([(x(tick), _TOP), (x(tick), _BOTTOM)], _GRID))
        shapes.append(_text(x(tick), _BOTTOM + 18, f"{tick:g}", 'class="size" text-anchor="middle"'))
    for tick in y_ticks:
        shapes.append(_line([(_LEFT, y(tick)), (_RIGHT, y(tick))], _GRID))
        shapes.append(_text(_LEFT - 8, y(tick) + 4, f"{tick:.7f}".rstrip("0").rstrip("."), 'text-anchor="end"'))
    shapes.append(_text((_LEFT + _RIGHT) / 2, HEIGHT - 14, f"File size, {unit}", 'text-anchor="middle"'))
    upright = 'text-anchor="middle" transform="rotate(-90)"'
    shapes.append(_text(-(_TOP + _BOTTOM) / 2, 18, "KL divergence from the source (lower is better)", upright))

    places = [(x(point.size / factor), y(point.divergence)) for point in points]
    best = [place for index, place in enumerate(places) if all(place[1] > other[1] for other in places[:index])]
    shapes.append(_line(best, _BLUE))
    taken: list[Box] = [(left - 5, top - 5, left + 5, top + 5) for left, top in places]
    for point, (left, top), (low, high) in zip(points, places, bars, strict=True):
        shapes.append(_line([(left, y(low)), (left, y(high))], _BLUE))
        shapes.append(f'<circle cx="{left}" cy="{top}" r="4" fill="{_BLUE}"/>')
        taken.append(box := _free_box(left, top, _CHARACTER * len(point.label), taken))
        if min(abs(box[1] - top), abs(box[3] - top)) > _LINE:  # too far to be seen as this point's
            shapes.append(
                _line([(left, top), (min(box[0], box[2], key=lambda end: abs(end - left)), box[3] - 7)], "#999")
            )
        shapes.append(_text(box[0], box[3] - 3, point.label, 'class="label"'))
    frame = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} fill="{_INK}">', *shapes, "</svg>\n"])


def _free_box(x: float, y: float, width: float, taken: list[Box]) -> Box:
    """For a point's label. Above it to the right, or below to the left, is clear of a falling line."""
    corners = [
        corner
        for step in range(0, HEIGHT, _LINE)
        for corner in ((x + 6, y - 2 - _LINE - step), (x - 6 - width, y + 2 + step))
    ]
    boxes = [(left, top, left + width, top + _LINE) for left, top in corners]
    inside = (box for box in boxes if box[0] > _LEFT and box[2] < WIDTH and box[1] > _TOP - _LINE and box[3] < _BOTTOM)
    return next((box for box in inside if not any(_overlap(box, other) for other in taken)), boxes[0])


def _overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] - 0.01 and b[1] < a[3] - 0.01


def _linear_ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range, with a margin."""
    margin = max(high - low, high / 10) / 20
    low, high = low - margin, high + margin
    decade = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(decade * multiple for multiple in (1, 2, 5, 10) if (high - low) / (decade * multiple) <= 8)
    return [step * index for index in range(max(math.floor(low / step), 0), math.ceil(high / step) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    exponents = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [
        multiple * 10.0**exponent for exponent in exponents for multiple in ((1, 2, 5) if high / low < 1e3 else (1,))
    ]
    first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]


def _line(places: Sequence[tuple[float, float]], colour: str) -> str:
    return f'<polyline points="{" ".join(f"{x:g},{y:g}" for x, y in places)}" fill="none" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape("".join(filter(str.isprintable, text)))}</text>'
