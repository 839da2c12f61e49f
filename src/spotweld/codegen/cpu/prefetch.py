"""Prefetches during the sweeps that would leave the memory bus idle.

The first sweep of a row waits for its input, the last for its output, and those between work in
cache. So the sweeps before the last fetch the output, and those after the first the next input.
"""

from __future__ import annotations

from typing import NamedTuple

from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.schedule import Schedule
from spotweld.codegen.cpu.vectors import prefetch
from spotweld.index.algebra import get_stride
from spotweld.index.expr import Axis, Index, hint
from spotweld.kernel.regions import Sweep, get_trip_count
from spotweld.kernel.terms import Buffer, Load, Term


class Prefetch(NamedTuple):
    buffer: Buffer
    offset: Index


def plan_prefetches(schedule: Schedule, sweep: Sweep, lanes: Axis) -> list[Prefetch]:
    """Returns the prefetches of `sweep`. If `lanes` is a column axis, a row includes all of it."""
    region = schedule.region
    same_axes_sweeps = [candidate for candidate in region.sweeps if candidate.axes == sweep.axes]
    rows = [axis for axis in region.outer + region.serial if axis is not lanes]
    length = hint(get_trip_count(tuple({*sweep.axes, lanes})))
    if (
        len(same_axes_sweeps) < 2
        or not (rows and sweep.axes)
        or length > schedule.tuning.max_prefetched_row_length
    ):
        return []

    def get_row_stride(term: Term) -> Index | None:
        if not isinstance(term.op, Load) or term.operands or term.op.buffer.is_scratch:
            return None
        is_contiguous = get_stride(term.op.offset, lanes) == 1
        step = get_stride(term.op.offset, rows[-1])
        return step if is_contiguous and step != 0 else None

    prefetches = []
    if sweep is same_axes_sweeps[1]:
        steps = ((term, get_row_stride(term)) for term in same_axes_sweeps[0].iterate_terms())
        prefetches += [
            Prefetch(term.access.buffer, term.access.offset + step)
            for term, step in steps
            if step is not None
        ]
    if sweep is same_axes_sweeps[0]:
        targets = [
            write.target
            for write in same_axes_sweeps[-1].writes
            if get_row_stride(write.target) is not None
        ]
        prefetches += [Prefetch(target.access.buffer, target.access.offset) for target in targets]
    return prefetches


def emit_prefetch(scope: HostScope, location: Prefetch) -> None:
    prefetch(scope.emit_pointer(*location), scope.lanes * location.buffer.dtype.bytes)
