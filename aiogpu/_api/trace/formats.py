"""A trace as a picture, and for Perfetto."""

import json
import math
from collections.abc import Iterator
from html import escape

from aiogpu._api.trace.recorder import Span
from aiogpu._api.trace.summary import duration, time_by_name

_WIDTH, _LEFT, _RIGHT, _TOP, _PITCH = 900, 130, 30, 28, 24  # pixels
_ROWS = 64
_PID = 0  # no row has this number, so Perfetto calls none the main thread
_LETTER = 6.7  # the width of one, in the monospaced font
_COLOURS = ("#8ecae6", "#ffb703", "#95d5b2", "#f4a6b7", "#c3b1e1", "#f6bd8b", "#d9e27c")
_OTHER, _WAIT = "#b8c4cc", "#e9ecef"


def perfetto(spans: list[Span]) -> str:
    """Chrome's trace event format, with a thread for each task."""
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": _PID, "tid": row + 1, "args": {"name": task}}
        for row, task in {span.row: span.task for span in spans}.items()
    ]
    events.append({"ph": "M", "name": "process_name", "pid": _PID, "args": {"name": "aiogpu"}})
    free: dict[int, int] = {}  # a thread's slices must not overlap, but staged copies do
    for span in spans:
        start = max(round(span.start * 1e9), free.get(span.row, 0))
        end = free[span.row] = max(round(span.end * 1e9), start)
        where = {"ph": "X", "pid": _PID, "tid": span.row + 1, "cat": span.kind}
        events.append(
            {**where, "name": _label(span), "ts": start / 1e3, "dur": (end - start) / 1e3}
        )
    return json.dumps({"traceEvents": events})


def svg(spans: list[Span]) -> str:
    tasks = {span.row: span.task for span in spans}
    tops = {row: _TOP + n * _PITCH for n, row in enumerate(sorted(tasks)[:_ROWS])}
    bottom = _TOP + _PITCH * len(tops)
    height = bottom + (_PITCH if len(tasks) > _ROWS else 8)
    first = spans[0].start if spans else 0.0
    whole = max([1e-6, *(span.end - first for span in spans)])
    scale = (_WIDTH - _LEFT - _RIGHT) / whole
    colours = {
        name: colour for (name, _), colour in zip(time_by_name(spans), _COLOURS, strict=False)
    }

    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>']
    for time in _ticks(whole):
        x = _LEFT + time * scale
        parts.append(f'<path d="M{x:.1f} {_TOP - 6}V{bottom}" stroke="#dee2e6"/>')
        parts.append(_text(x, 16, duration(time) if time else "0", "middle"))
    for row, top in tops.items():
        parts.append(_text(_LEFT - 8, top + 14, _cut(tasks[row], _LEFT - 12), "end"))
    drawn: set[tuple[int, int]] = set()  # one bar for all the spans that fit in a pixel
    for span in spans:
        x, width = _LEFT + (span.start - first) * scale, (span.end - span.start) * scale
        if span.row not in tops or (width < 1 and (span.row, int(x)) in drawn):
            continue
        drawn.add((span.row, int(x)))
        top, label = tops[span.row], _label(span)
        fill = _WAIT if span.kind == "wait" else colours.get(span.name, _OTHER)
        parts.append(
            f'<g><title>{escape(label)}: {duration(span.end - span.start)}</title><rect x="{x:.1f}"'
            f' y="{top}" width="{max(width - 1, 1):.1f}" height="20" rx="2" fill="{fill}"/>'
            f"{_text(x + 4, top + 14, _cut(label, width - 8), 'start') * (width > 36)}</g>"
        )
    if len(tasks) > _ROWS:
        parts.append(_text(_LEFT, bottom + 14, f"and {len(tasks) - _ROWS} more tasks", "start"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
        ' style="max-width:100%" role="img" aria-label="A timeline with a row for each task"'
        ' font-family="monospace" font-size="11" fill="#212529">\n' + "\n".join(parts) + "\n</svg>"
    )


def html(spans: list[Span], summary: str) -> str:
    return f"{svg(spans)}\n<pre>{escape(summary)}</pre>"


def page(body: str) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>aiogpu trace</title>\n{body}\n'


def _label(span: Span) -> str:
    return f"waits for {span.name}" if span.kind == "wait" else span.name


def _ticks(whole: float) -> Iterator[float]:
    power = 10.0 ** math.floor(math.log10(whole / 8))
    step = next(power * n for n in (1, 2, 5, 10) if power * n >= whole / 8 or n == 10)
    return (n * step for n in range(int(whole / step) + 1))


def _cut(text: str, pixels: float) -> str:
    room = int(pixels / _LETTER)
    return text if len(text) <= room else text[: max(room - 1, 0)] + "…"


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
