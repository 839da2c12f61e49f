"""Arranges a row's reductions and writes into as few sweeps as their dependencies allow."""

from __future__ import annotations

from collections.abc import Container, Sequence

from spotweld.index.expr import Axis
from spotweld.kernel.regions import Region, Sweep, Write
from spotweld.kernel.terms import Buffer, Fold, Term, walk

_Slot = tuple[int, frozenset[Axis]]


def build_loop_nest(
    axes: Sequence[Axis],
    outer: frozenset[Axis],
    writes: Sequence[Write],
    overwritten: Container[Buffer] = (),
) -> Region:
    """Builds the region that performs `writes`, with a sweep for each set of axes at each level.

    A term's level is the number of reductions that must finish, one after another, before it can be
    computed. Writes to `overwritten` buffers come last, since any sweep may read their old values.
    """
    levels: dict[Term, int] = {}
    slots: dict[_Slot, tuple[list[Term], list[Write]]] = {}
    for term in walk([term for write in writes for term in write.needs]):
        levels[term] = max([levels[operand] for operand in term.operands], default=0)
        if isinstance(term.op, Fold):
            # Within a chain, a matmul also loops over its columns.
            loops = term.op.over | (term.axes - outer)
            slots.setdefault((levels[term], loops), ([], []))[0].append(term)
            levels[term] += not term.op.is_running
    last = max(levels.values(), default=0)
    leveled_writes = [
        (last if write.target.access.buffer in overwritten else levels[write.value], write)
        for write in writes
    ]
    for level, write in sorted(leveled_writes, key=lambda pair: -pair[0]):
        inner = write.target.axes - outer
        # Defer a write to a later sweep over the same axes, instead of adding a sweep.
        later = (candidate for candidate in range(level, last + 1) if (candidate, inner) in slots)
        slots.setdefault((next(later, level), inner), ([], []))[1].append(write)

    def get_sort_key(slot: _Slot) -> tuple[int, bool, int]:
        overwrites = any(write.target.access.buffer in overwritten for write in slots[slot][1])
        return slot[0], overwrites, -len(slot[1]) if overwrites else len(slot[1])

    def build_sweep(slot: _Slot) -> Sweep:
        folds, sweep_writes = slots[slot]
        return Sweep(
            tuple(axis for axis in axes if axis in slot[1]), tuple(folds), tuple(sweep_writes)
        )

    sweeps = map(build_sweep, sorted(slots, key=get_sort_key))
    return Region(tuple(axis for axis in axes if axis in outer), (), tuple(sweeps))
