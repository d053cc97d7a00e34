"""Draws figures by size as an SVG chart with logarithmic axes."""

import math
from collections.abc import Callable, Mapping
from xml.sax.saxutils import escape

# The size of the image, and the edges of the plotting area within it, in pixels.
WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 690, 45, 380

# One colour for each line, chosen so that colour-blind readers can tell them apart. The last is for
# a yardstick such as the hardware's limit, whose line is dashed.
COLORS = ["#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#777777"]


def text(x: float, y: float, content: str, anchor: str = "middle") -> str:
    """Returns an SVG element that draws `content`."""
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(content)}</text>'


def draw(
    title: str, lines: Mapping[str, Mapping[int, float]], format_size: Callable[[int], str]
) -> str:
    """Returns the chart as SVG text.

    `lines` maps each line's name to its positive values by size. It must have one entry for each of
    COLORS. `format_size` labels the horizontal axis.
    """
    sizes = sorted({size for line in lines.values() for size in line})
    decades = [math.log10(time) for line in lines.values() for time in line.values()]
    low, high = math.floor(min(decades)), math.ceil(max(decades))

    def x_of(size: int) -> float:
        span = math.log(sizes[-1] / sizes[0]) or 1
        return LEFT + (RIGHT - LEFT) * math.log(size / sizes[0]) / span

    def y_of(time: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(time) - low) / (high - low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(WIDTH / 2, 24, title),
        *(text(x_of(size), BOTTOM + 22, format_size(size)) for size in sizes),
    ]
    for time in (10.0**decade for decade in range(low, high + 1)):
        parts.append(f'<path d="M{LEFT} {y_of(time):.1f}H{RIGHT}" stroke="#dddddd"/>')
        parts.append(text(LEFT - 8, y_of(time) + 4, f"{time:,g}", "end"))
    for index, ((name, line), color) in enumerate(zip(lines.items(), COLORS, strict=True)):
        points = " ".join(f"{x_of(size):.1f},{y_of(line[size]):.1f}" for size in line)
        # A line is wider for each later one that coincides with it, so that all stay visible.
        width = 2 + 4 * list(lines.values())[index + 1 :].count(line)
        style = f'fill="none" stroke="{color}" stroke-width="{width}"'
        style += ' stroke-dasharray="5 4"' if color == COLORS[-1] else ""
        y = TOP + 16 + 19 * index
        parts.append(f'<polyline points="{points}" {style}/>')
        parts.append(f'<path d="M{LEFT + 12} {y}h28" {style}/>')
        parts.append(text(LEFT + 48, y + 4, name, "start"))
    return "\n".join([*parts, "</svg>\n"])
