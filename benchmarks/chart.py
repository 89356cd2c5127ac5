"""The packing results as a bar chart."""

COLOURS = {"flock": "#9aa3ad", "reslock": "#e8973a", "leased": "#3b7fc4"}
LEFT, UNIT, BAR, GAP = 150, 90, 14, 12


def draw(results: dict[str, dict[str, dict[str, float]]]) -> str:
    shapes, y, longest = [], 36, 1.0
    for workload, by_guard in results.items():
        shapes.append(f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{workload}</text>')
        for guard in filter(by_guard.__contains__, COLOURS):
            ratio = by_guard[guard]["ratio"]
            shapes.append(
                f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="{BAR - 2}" fill="{COLOURS[guard]}"/>'
            )
            shapes.append(
                f'<text x="{LEFT + ratio * UNIT + 5:.0f}" y="{y + 10}">{ratio:.2f} {guard}</text>'
            )
            y, longest = y + BAR, max(longest, ratio)
        y += GAP
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + longest * UNIT + 90:.0f}" height="{y}"',
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="18" font-weight="bold">Time over the lower bound (dashed), on emulated cards</text>',
        *shapes,
        f'<path d="M{LEFT + UNIT} 28V{y - 6}" stroke="black" stroke-dasharray="3"/>',
        "</svg>\n",
    ])  # fmt: skip
