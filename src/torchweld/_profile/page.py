"""A report as HTML, with its charts in SVG. All text from the model goes through `_text`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._progress import printable
from . import summary
from .step import Step

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 170, 46, 10
_LEGEND = {"native": "generated kernel", "onednn": "oneDNN", "aten": "fallback", "python": "Python around the model"}
# Every rule is under one class, since a notebook shares its page with other outputs.
_STYLE = """<style>
.torchweld { font: 14px/1.45 system-ui, sans-serif; max-width: 960px }
.torchweld h3 { margin: 1.4em 0 .3em; font-size: 1.05em }
.torchweld p { margin: .3em 0 }
.torchweld svg { width: 100%; display: block }
.torchweld svg text { font-size: 11px; fill: currentColor }
.torchweld svg line { stroke: #8884 }
.torchweld rect:hover { opacity: .6 }
.torchweld table { border-collapse: collapse; width: 100%; font-size: 13px }
.torchweld th, .torchweld td { padding: 2px 8px; text-align: left; vertical-align: top; border-bottom: 1px solid #8883 }
.torchweld td { overflow-wrap: anywhere }
.torchweld th, .torchweld td.short { white-space: nowrap }
.torchweld details { margin-top: 1.4em }
.torchweld .native { fill: #2f7ed8; color: #2f7ed8 }
.torchweld .onednn { fill: #1a9e77; color: #1a9e77 }
.torchweld .aten { fill: #e0662b; color: #e0662b }
.torchweld .python { fill: #888; color: #888 }
</style>"""


def _text(text: str) -> str:
    return html.escape(printable(text))


class _Bar(NamedTuple):
    width: float
    height: float
    engine: str
    label: str


def _chart(title: str, caption: str, bars: Sequence[_Bar], top: float) -> Iterator[str]:
    """Heights are shares, and `top` is the axis's end."""
    total, room = sum(bar.width for bar in bars), _WIDTH - _LEFT
    if not total or not top:
        return
    yield f"<h3>{title}</h3><p>{caption}</p>"
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 2 * _MARGIN}" role="img" aria-label="{title}">'
    for quarter in range(5):
        y = _MARGIN + _HEIGHT * (1 - quarter / 4)
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{100 * top * quarter / 4:g}%</text>'
    x = float(_LEFT)
    for bar in bars:
        width, height = room * bar.width / total, _HEIGHT * min(bar.height / top, 1)
        place = f'x="{x:.2f}" y="{_MARGIN + _HEIGHT - height:.2f}" height="{height:.2f}"'
        yield f'<rect class="{_text(bar.engine)}" {place} width="{width - min(1, width / 5):.2f}">'
        yield f"<title>{_text(bar.label)}</title></rect>"
        x += width
    yield "</svg>"


def _axis_end(share: float) -> float:
    """Four times a round number."""
    unit = 10 ** math.floor(math.log10(share / 4)) if share > 0 else 0
    return next(4 * unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if 4 * unit * factor >= share)


def _charts(steps: Sequence[Step]) -> Iterator[str]:
    layers = [
        _Bar(1, each.share, max(each.steps, key=lambda step: step.seconds).engine, f"{each.modules}: {each.share:.1%}")
        for each in summary.by_module(steps)
    ]
    engines = {step.engine for step in steps}
    legend = " ".join(
        f'<span class="{name}">&#9632;</span> {text}' for name, text in _LEGEND.items() if name in engines
    )
    caption = f"Each module's share of the time, in the order in which they ran. Point at a bar for its name. {legend}"
    yield from _chart("Time by layer", caption, layers, _axis_end(max(bar.height for bar in layers)))
    rated = [
        _Bar(step.share, (step.rate or 0) / step.peak, step.engine, ", ".join(filter(None, step.cells())))
        for step in steps
        if step.peak
    ]
    caption = "A kernel is as wide as its time, and as high as its share of this CPU's peak in arithmetic or memory."
    caption += " Bars end at 100%, which a Winograd convolution can pass."
    yield from _chart("Each step against its peak", caption, rated, 1)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"<table><tr>{''.join(f'<th>{each}</th>' for each in headings)}</tr>"
    for row in rows:
        cells = (f"<td{' class=short' * (len(each) < 20)}>{_text(each)}</td>" for each in row)
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table>"


def _sections(steps: Sequence[Step]) -> Iterator[str]:
    if fallbacks := summary.by_reason(steps):
        yield "<h3>Fallbacks</h3>"
        reasons = ((f"{f.share:.1%}", f.modules, f.operators, f.first.reason, f.advice) for f in fallbacks)
        yield from _table(("time", "module", "operators", "reason", "what to do"), reasons)
    yield from _charts(steps)
    yield "<h3>Time by kind of step</h3>"
    yield from _table(("time", "steps", "module", "operators", "engine", "precision", "of peak"), _kinds(steps))
    yield f"<details><summary>All {len(steps)} steps</summary>"
    headings = "module", "operators", "engine", "precision", "shape", "time", "rate / peak", "reason"
    yield from _table(headings, (step.cells() for step in steps))
    yield "</details>"


def _kinds(steps: Sequence[Step]) -> Iterator[tuple[str, ...]]:
    for kind in summary.by_kind(steps):
        names = kind.modules, kind.operators, kind.first.engine, kind.first.precision
        yield f"{kind.share:.1%}", str(len(kind.steps)), *names, "" if kind.of_peak is None else f"{kind.of_peak:.0%}"


def fragment(verdict: str, steps: Sequence[Step], notes: Sequence[str]) -> str:
    parts = [
        f"<p><b>{' '.join(map(_text, verdict.splitlines()))}</b></p>",
        *(f"<p>{_text(note)}</p>" for note in notes),
    ]
    return "\n".join(['<div class="torchweld">', _STYLE, *parts, *(_sections(steps) if steps else ()), "</div>"])


def whole(title: str, body: str) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f'<meta name="color-scheme" content="light dark"><title>{_text(title)}</title>'
    heading = f"<h2>{_text(title)}</h2>"
    look = "font-family: system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em"
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head>\n<body style="{look}">{heading}\n{body}</body></html>\n'
    )
