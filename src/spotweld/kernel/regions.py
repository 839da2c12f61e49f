"""A kernel is phases of independent regions; a region is parallel rows, each swept in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spotweld.fusion.tasks import Task
from spotweld.graph.dtypes import DType
from spotweld.graph.nodes import Iota
from spotweld.index.expr import (
    Axis,
    Index,
    get_upper_bound,
    hint,
    is_size,
    multiply_indices,
    sum_indices,
)
from spotweld.index.shapes import compute_offset, get_contiguous_strides
from spotweld.kernel.terms import Buffer, Fold, Load, Term, is_product, is_sort, walk

# The approximate cost of sorting, per element.
_SORT_COST = 64


class Write(NamedTuple):
    target: Term  # A load, used here only to identify the destination.
    value: Term
    mask: Term  # The write is skipped where this is false.
    # For a column reduction, the fold that combines all rows' values in the target. Splitting
    # replaces such a write by accumulation in blocks.
    across_rows: str = ""

    @property
    def needs(self) -> tuple[Term, ...]:
        return *self.target.operands, self.value, self.mask


@dataclass(frozen=True, eq=False)
class Sweep:
    """Loops over a row, or runs once if it has no axes. Each iteration reads before it writes."""

    axes: tuple[Axis, ...]
    folds: tuple[Term, ...] = ()
    writes: tuple[Write, ...] = ()

    @property
    def needs(self) -> list[Term]:
        """The terms that each iteration evaluates."""
        operands = [operand for fold in self.folds for operand in fold.operands]
        return operands + [term for write in self.writes for term in write.needs]

    def iterate_terms(self) -> Iterator[Term]:
        """Yields the terms that this sweep computes, and the earlier results that it uses."""
        return walk(self.needs, below=get_same_sweep_operands)


def get_same_sweep_operands(term: Term) -> Sequence[Term]:
    """Returns the operands of `term` that the same sweep computes: none for a reduction."""
    is_finished = isinstance(term.op, Fold) and not term.op.is_running
    return () if is_finished else term.operands


@dataclass(frozen=True, eq=False)
class Region:
    """Loops, outermost first: `outer` in any order or in parallel, then `serial` in order.

    The extent of an axis may depend on an outer one, as that of a ragged last block does.
    """

    outer: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    sweeps: tuple[Sweep, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        inner = [axis for sweep in self.sweeps for axis in sweep.axes]
        return tuple(dict.fromkeys([*self.outer, *self.serial, *inner]))

    @property
    def looping_sweeps(self) -> list[Sweep]:
        return [sweep for sweep in self.sweeps if sweep.axes]

    @property
    def writes(self) -> list[Write]:
        return [write for sweep in self.sweeps for write in sweep.writes]

    @property
    def products(self) -> list[Term]:
        """The matmuls, in dependency order. A region that has any is run in blocks."""
        return [fold for sweep in self.sweeps for fold in sweep.folds if is_product(fold)]

    @property
    def has_sort(self) -> bool:
        return any(is_sort(fold) for sweep in self.sweeps for fold in sweep.folds)

    def collect_terms(self) -> list[Term]:
        """Returns every term, including the targets of writes."""
        roots = [
            term
            for sweep in self.sweeps
            for term in (*sweep.folds, *sweep.needs, *(write.target for write in sweep.writes))
        ]
        return list(walk(roots))

    def collect_buffers(self) -> list[Buffer]:
        accesses = [term.op for term in self.collect_terms() if isinstance(term.op, Load)]
        return list(dict.fromkeys(access.buffer for access in accesses))

    def collect_indices(self) -> list[Index]:
        """Returns every index expression that the loops evaluate."""
        expressions: list[Index] = [axis.extent for axis in self.axes]
        for term in self.collect_terms():
            if isinstance(term.op, Load):
                expressions += [term.op.offset, *term.op.margins]
            elif isinstance(term.op, Iota):
                expressions.append(term.op.expression)
        return list(dict.fromkeys(expressions))

    def estimate_work(self) -> Index:
        """Estimates the run time as instructions plus bytes moved, summed over all elements."""
        operands = {operand for matmul in self.products for operand in matmul.operands}
        packing = sum_indices(
            get_trip_count(tuple(operand.axes)) * operand.dtype.bytes for operand in operands
        )
        return packing + get_trip_count(self.outer + self.serial) * sum_indices(
            get_trip_count(sweep.axes) * _estimate_iteration_cost(sweep) for sweep in self.sweeps
        )


@dataclass(eq=False)
class Kernel:
    """One launch. Each phase sees the results of those before it."""

    device: str
    phases: list[list[Region]]
    name: str  # Its last few ops, such as add_gelu, for profilers and reports.
    tasks: Sequence[Task] = ()  # The tasks that it was built from, for reports.

    @property
    def regions(self) -> list[Region]:
        return [region for phase in self.phases for region in phase]


def get_trip_count(axes: Sequence[Axis]) -> Index:
    """Returns the product of the extents of `axes`, with ragged blocks counted as full."""
    return multiply_indices(
        axis.extent if is_size(axis.extent) else int(get_upper_bound(axis.extent)) for axis in axes
    )


def estimate_trip_count(axes: Sequence[Axis]) -> int:
    """Estimates the trip count of `axes`. A dynamic one counts as at least 64, as it may grow."""
    count = get_trip_count(axes)
    return (
        count if isinstance(count, int) else int(min(max(hint(count), 64), get_upper_bound(count)))
    )


def allocate_temporary(axes: Sequence[Axis], dtype: DType) -> Load:
    """Returns an access to a new buffer with one element per iteration of `axes`."""
    strides = get_contiguous_strides(tuple(get_trip_count((axis,)) for axis in axes))
    return Load(Buffer(dtype, count=get_trip_count(axes)), compute_offset(tuple(axes), strides))


def _estimate_iteration_cost(sweep: Sweep) -> int:
    if multiplications := sum(map(is_product, sweep.folds)):
        return multiplications
    terms = [*sweep.iterate_terms(), *(write.target for write in sweep.writes)]
    varying = [term for term in terms if not sweep.axes or not term.axes.isdisjoint(sweep.axes)]
    moved = sum(term.dtype.bytes for term in varying if isinstance(term.op, Load))
    return (
        1 + moved + _SORT_COST * sum(map(is_sort, sweep.folds)) + sum(term.cost for term in varying)
    )
