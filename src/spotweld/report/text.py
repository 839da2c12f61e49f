"""Prints a report as a table. The page takes its phrases from here too."""

from __future__ import annotations

import collections
import itertools
import os
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from spotweld.graph.nodes import Origin
from spotweld.report.entries import (
    KernelEntry,
    RefusedFusion,
    Step,
    format_location,
    format_op_with_location,
)
from spotweld.report.recording import Recording

Row = tuple[str, ...]

COST_HEADER = ("share", "time", "runs", "step", "ops", "source")

_MAX_CELL_WIDTH = 36
_MAX_COST_ROWS = 10


def format_text(name: str, recording: Recording) -> str:
    sections = [f"{name}: {format_headline(recording)}"]
    if rows := [*build_cost_rows(recording).values()]:
        sections.append("\n".join(["Costliest steps", *_format_table([COST_HEADER, *rows])]))
    if recording.launches:
        sections.append("\n".join(_format_kernel_table(recording)))
    calls = [
        (call.name, _format_locations(call.origins), call.reason)
        for call in recording.library_calls
    ]
    if calls:
        sections.append(
            "\n".join(
                ["Library calls", *_format_table(_merge_duplicate_rows(calls), 2 * _MAX_CELL_WIDTH)]
            )
        )
    for title, lines in build_sections(recording).items():
        sections.append("\n".join([title, *(f"  {line}" for line in lines)]))
    return "\n\n".join(sections)


def format_headline(recording: Recording) -> str:
    if not recording.runs:
        return "nothing was compiled, so all of it ran in eager PyTorch"
    calls = len(recording.library_calls)
    moved = sum(kernel.bytes_moved for kernel, _ in recording.launches)
    saved = sum(kernel.bytes_saved for kernel, _ in recording.launches)
    return (
        f"{_format_count(len(recording.launches), 'kernel')} and "
        f"{_format_count(calls, 'library call')} "
        f"in {_format_count(len(recording.runs), 'graph')}; "
        f"kernels move {format_bytes(moved)} and save {format_bytes(saved)}"
    )


def build_cost_rows(recording: Recording) -> dict[Step, Row]:
    """Returns rows for the slowest measured steps. Identical steps share the row of the first."""
    kernel_indices = recording.get_kernel_indices()
    timings: list[tuple[Step, float]] = [*recording.launches, *recording.calls]
    groups: dict[tuple[Any, ...], list[Step]] = collections.defaultdict(list)
    for step in (timed_step for timed_step, _ in timings if timed_step.seconds):
        if isinstance(step, KernelEntry):
            ops, size = ", ".join(_merge_duplicates(step.ops)), step.bytes_moved
        else:
            ops, size = step.name, None
        groups[ops, _format_locations(step.origins), size].append(step)
    seconds = {key: sum(step.seconds or 0 for step in steps) for key, steps in groups.items()}
    total, rows = sum(seconds.values()), {}
    for key in sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MAX_COST_ROWS]:
        first = groups[key][0]
        kind = (
            f"kernel {kernel_indices[first]}" if isinstance(first, KernelEntry) else "library call"
        )
        cost = f"{seconds[key] / total:.0%}", format_time(seconds[key]), str(len(groups[key]))
        rows[first] = (*cost, kind, *key[:2])
    return rows


def build_sections(recording: Recording) -> dict[str, list[str]]:
    """Returns the lines of each nonempty section, by title."""
    sections = {
        "Obstacles to saving": ["none"] if recording.obstacles == [] else recording.obstacles or [],
        "Refused fusions": [format_refusal(refusal) for refusal in recording.refusals],
        "NaN checks dropped": [format_op_with_location(origin) for origin in recording.promotions],
        "Graph breaks": [
            f"{format_location(Origin('', graph_break.file, graph_break.line))}: "
            f"{graph_break.reason}"
            for graph_break in recording.breaks
        ],
        "Notes": recording.notes,
    }
    if recording.runs:
        stages = [f"{stage} {format_time(time)}" for stage, time in recording.seconds.items()]
        sections["Compile time"] = [", ".join(stages)]
    return {title: _merge_duplicates(lines) for title, lines in sections.items() if lines}


def format_refusal(refusal: RefusedFusion) -> str:
    later, earlier = map(format_op_with_location, (refusal.later, refusal.earlier))
    return f"{later} stays apart from {earlier}: {refusal.reason}"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def format_time(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_timing(kernel: KernelEntry) -> Row:
    """Formats the measured time and bandwidth of `kernel`, and its fractions of copy and peak."""
    if not (kernel.seconds and kernel.copy_seconds):
        return ()
    bandwidth = f"{format_bytes(kernel.bytes_moved / kernel.seconds)}/s"
    of_copy = f"{kernel.copy_seconds / kernel.seconds:.0%}"
    of_peak = "" if kernel.share_of_peak is None else f"{kernel.share_of_peak:.0%}"
    return format_time(kernel.seconds), bandwidth, of_copy, of_peak


def _format_kernel_table(recording: Recording) -> list[str]:
    """Kernels with identical cells, such as those of repeated layers, share a row."""
    kinds = {kernel: graph.kind for graph in recording.runs for kernel in graph.kernels}
    first: dict[Row, Row] = {}
    counts: collections.Counter[Row] = collections.Counter()
    for index, (kernel, _) in enumerate(recording.launches):
        traffic = format_bytes(kernel.bytes_moved), format_bytes(kernel.bytes_saved)
        ops = ", ".join(_merge_duplicates(kernel.ops))
        row = (kinds[kernel], ops, _format_locations(kernel.origins), *traffic, kernel.schedule)
        first.setdefault(row, (str(index), *format_timing(kernel)))
        counts[row] += 1
    header: Row = ("#", "runs", "graph", "ops", "source", "moved", "saved", "schedule")
    rows = [(index, str(counts[row]), *row, *timing) for row, (index, *timing) in first.items()]
    header += ("time", "bandwidth", "of copy", "of peak")
    return ["Kernels", *_format_table([header[: len(rows[0])], *rows])]


def _format_table(rows: Sequence[Row], max_width: int = _MAX_CELL_WIDTH) -> list[str]:
    lines = [
        line
        for row in rows
        for line in itertools.zip_longest(
            *(textwrap.wrap(cell, max_width, break_long_words=False) for cell in row),
            fillvalue="",
        )
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _merge_duplicate_rows(rows: Iterable[Row]) -> list[Row]:
    return [
        (_format_repetition(op, n), *cells) for (op, *cells), n in collections.Counter(rows).items()
    ]


def _merge_duplicates(texts: Iterable[str]) -> list[str]:
    return [_format_repetition(text, count) for text, count in collections.Counter(texts).items()]


def _format_repetition(text: str, count: int) -> str:
    return text if count == 1 else f"{text} (x{count})"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _format_locations(origins: Iterable[Origin]) -> str:
    lines: dict[str, set[int]] = {}
    for origin in origins:
        if origin.file:
            lines.setdefault(os.path.basename(origin.file), set()).add(origin.line)
    return " ".join(
        f"{file}:{', '.join(map(str, sorted(line_numbers)))}"
        for file, line_numbers in lines.items()
    )
