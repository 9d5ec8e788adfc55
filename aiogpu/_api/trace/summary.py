"""A trace in words."""

import heapq
import math
from collections import Counter

from aiogpu._api.trace.recorder import Span

_NAMES, _WAITS = 12, 5  # lines


def concurrency(spans: list[Span]) -> float:
    """The mean number of tasks at work, over the time in which any is."""
    total, covered, reach = 0.0, 0.0, -math.inf
    for span in spans:
        if span.kind != "wait":
            total += span.end - span.start
            covered += max(span.end - max(span.start, reach), 0)
            reach = max(reach, span.end)
    return total / covered if covered else 0.0


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def time_by_name(spans: list[Span]) -> list[tuple[str, float]]:
    """The longest first."""
    seconds: dict[str, float] = {}
    for span in spans:
        if span.kind != "wait":
            seconds[span.name] = seconds.get(span.name, 0) + span.end - span.start
    return sorted(seconds.items(), key=lambda item: -item[1])


def summarise(spans: list[Span], unfinished: int, dropped: int) -> str:
    lines = ["No finished device work"]
    if spans:
        whole = max(span.end for span in spans) - spans[0].start
        tasks = len({span.row for span in spans})
        lines = [
            f"{tasks} task{'s' * (tasks > 1)} in {duration(whole)}, "
            f"concurrency {concurrency(spans):.2f}",
            "",
            f"{'Device time':>12}{'Count':>8}  Work",
        ]
    counts = Counter(span.name for span in spans if span.kind != "wait" and not span.resumed)
    for name, seconds in time_by_name(spans)[:_NAMES]:
        lines.append(f"{duration(seconds):>12}{counts[name]:>8}  {name}")
    if len(counts) > _NAMES:
        lines.append(f"{'':22}and {len(counts) - _NAMES} shorter ones")
    waits = (span for span in spans if span.kind == "wait")
    if longest := heapq.nlargest(_WAITS, waits, key=lambda span: span.end - span.start):
        lines += ["", "Longest waits"]
        lines += [f"{duration(s.end - s.start):>12}  {s.task} for {s.name}" for s in longest]
    if unfinished:
        lines += ["", f"Not shown: {unfinished} that the device has yet to finish"]
    if dropped:
        lines += ["", f"Not recorded: {dropped} past the trace's limit"]
    return "\n".join(lines)
