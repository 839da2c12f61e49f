"""Renders a report as one HTML page."""

from __future__ import annotations

import collections
import functools
import linecache
from typing import Any

import jinja2

from spotweld.graph.nodes import Origin
from spotweld.report import text
from spotweld.report.entries import KernelEntry, format_location, get_short_name
from spotweld.report.recording import Recording


def format_page(name: str, recording: Recording) -> str:
    steps = [step for graph in recording.runs for step in graph.steps]
    kernel_indices = recording.get_kernel_indices()
    # Repeated layers have the same code, which the page holds once.
    listings: dict[str, KernelEntry] = {}
    listing_of = {
        kernel: listings.setdefault(kernel.listing.llvm, kernel) for kernel in kernel_indices
    }
    refusals = collections.defaultdict(list)
    for refusal in recording.refusals:
        refusals[refusal.later].append(text.format_refusal(refusal))
    return _load_template().render(
        name=name,
        runs=recording.runs,
        headline=text.format_headline(recording),
        cost_header=text.COST_HEADER,
        costliest=text.build_cost_rows(recording),
        findings=text.build_sections(recording),
        identifiers={step: f"step{index}" for index, step in enumerate(steps)},
        numbers=kernel_indices,
        listings=listings.values(),
        listing_of=listing_of,
        refusals=refusals,
    )


def _arrange_columns(kernel: KernelEntry) -> list[list[Origin]]:
    """Arranges the ops of `kernel` in columns, each just before its first user, for short edges."""
    distance = dict.fromkeys(kernel.uses, 0)
    for origin, used in reversed(kernel.uses.items()):
        for source in used:
            distance[source] = max(distance.get(source, 0), distance[origin] + 1)
    columns = collections.defaultdict(list)
    for origin in kernel.uses:
        columns[distance[origin]].append(origin)
    return [columns[depth] for depth in sorted(columns, reverse=True)]


def _read_source_lines(origins: list[Origin]) -> dict[str, str]:
    """Maps the source location of each of `origins` to the text of that line."""
    lines = {
        format_location(origin): linecache.getline(origin.file, origin.line) for origin in origins
    }
    return {location: line.strip() for location, line in lines.items() if location}


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "bytes": text.format_bytes,
        "time": text.format_time,
        "timing": text.format_timing,
        "short_name": get_short_name,
        "place": format_location,
        "columns": _arrange_columns,
        "source_lines": _read_source_lines,
    }
    environment.filters |= filters
    return environment.get_template("page.html")
