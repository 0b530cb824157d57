"""A bar chart of rates, as plain SVG."""

from collections.abc import Iterator
from html import escape

# In pixels.
_WIDTH, _MARGIN, _HEADING = 720, 16, 68
_BARS_LEFT, _LONGEST_BAR = 190, 440
_ROW, _BAR, _GAP = 18, 14, 14

# The chart paints its own background, since a page's theme may not be the one that the browser reports.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --peer: #9aa4af }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --ours: #4493f8; --peer: #656c76 }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink, #1f2328) }
.strong { font-weight: 600 }
.faint { fill: var(--faint, #59636e) }
.paper { fill: var(--paper, #fff) }
.ours { fill: var(--ours, #0969da) }
.peer { fill: var(--peer, #9aa4af) }
"""


def _text(x: float, top: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{top + 12}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def _group(top: int, workload: str, rates: dict[str, float]) -> Iterator[str]:
    yield _text(_MARGIN, top, workload, "strong")
    best = max(rates.values())
    for row, (broker, rate) in enumerate(rates.items()):
        y, length = top + row * _ROW, _LONGEST_BAR * rate / (best or 1)
        style = "peer" if row else "ours"
        yield _text(_BARS_LEFT - 8, y, broker, "faint", anchor="end")
        yield f'<rect x="{_BARS_LEFT}" y="{y}" width="{length:.1f}" height="{_BAR}" class="{style}"/>'
        yield _text(_BARS_LEFT + length + 6, y, f"{rate:,.0f}", "strong" if rate == best else "")


def bar_chart(title: str, rates: dict[str, dict[str, float]]) -> str:
    """`rates` is by workload, then by broker. Each workload's first broker stands out."""
    shapes = [
        _text(_MARGIN, _MARGIN, title, "strong"),
        _text(_MARGIN, _MARGIN + _ROW, "Longer is faster. Each workload has its own scale.", "faint"),
    ]
    height = _HEADING
    for workload, by_broker in rates.items():
        shapes += _group(height, workload, by_broker)
        height += len(by_broker) * _ROW + _GAP
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect width="{_WIDTH}" height="{height}" rx="6" class="paper"/>',
        *shapes,
        "</svg>\n",
    ]
    return "\n".join(lines)
