"""Emits what one thread does for a region."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spotweld.codegen.cuda.memory import DeviceScope
from spotweld.codegen.cuda.schedule import (
    Axes,
    Schedule,
    ThreadTiling,
    count_vectors,
    find_partial_writes,
)
from spotweld.codegen.cuda.threads import Block, ThreadGroup
from spotweld.codegen.elements import get_register_type
from spotweld.codegen.folds import Accumulator, State
from spotweld.codegen.indices import as_integer
from spotweld.codegen.llvm import Register, flatten_groups, unflatten_groups
from spotweld.index.algebra import substitute
from spotweld.index.expr import (
    Axis,
    Index,
    get_lower_bound,
    get_upper_bound,
    is_size,
    multiply_indices,
)
from spotweld.kernel.loops import is_scan
from spotweld.kernel.regions import Sweep, get_trip_count
from spotweld.kernel.terms import Load, Term

# 2 ** 32 over the golden ratio, which spreads any regular pattern of offsets evenly.
_HASH_FACTOR = 0x9E3779B1


def unflatten_index(
    scope: DeviceScope, flat_index: Register, counts: Sequence[Index]
) -> list[Register]:
    positions = []
    for count in reversed(counts[1:]):
        divisor = as_integer(scope.emit_scalar_index(count), flat_index.element)
        quotient = flat_index.emit_binary("udiv", divisor)
        positions.append(flat_index - quotient * divisor)
        flat_index = quotient
    return [flat_index, *reversed(positions)] if counts else []


def clamp_index(scope: DeviceScope, index: Register, count: Index) -> tuple[DeviceScope, Register]:
    """Returns a scope that is inactive if `index` >= `count`, and `index` clamped to the range."""
    stop = as_integer(scope.emit_scalar_index(count), index.element)
    return scope.add_predicate(index < stop), index.call_intrinsic("smin", stop - 1)


def _choose_counter_type(axes: Axes) -> str:
    return "i32" if get_upper_bound(get_trip_count(axes)) < 2**30 else "i64"


def _enter(
    scope: DeviceScope, axes: Axes, lanes: int, flat_index: Register, is_in_range: bool
) -> DeviceScope:
    """Returns the scope of the vector at `flat_index`, which is clamped unless `is_in_range`."""
    counts = count_vectors(axes, lanes)
    if not is_in_range:
        scope, flat_index = clamp_index(scope, flat_index, multiply_indices(counts))
    for axis, position in zip(axes, unflatten_index(scope, flat_index, counts), strict=True):
        width = lanes if axis is axes[-1] else 1
        scope = scope.enter(axis, position * width, width)
    return scope


def _is_evenly_divisible(axes: Axes, lanes: int, step: int) -> bool:
    count = multiply_indices(count_vectors(axes, lanes))
    return isinstance(count, int) and count % step == 0


def _write(scopes: Sequence[DeviceScope], sweep: Sweep) -> None:
    """Emits the writes of `sweep` after all its loads, since a store may overwrite an operand."""
    for scope in scopes:
        scope.hoist([term for write in sweep.writes for term in write.needs])
    for scope in scopes:
        scope.write_all(sweep.writes)


class RegionEmitter:
    def __init__(self, schedule: Schedule, block: Block):
        self._schedule, self._region, self._block = schedule, schedule.region, block
        stride = schedule.threads // schedule.group_size if schedule.kind == "columns" else 1
        self._team = ThreadGroup(
            block, schedule.group_size, stride if schedule.group_size > 1 else 1
        )
        # For each fully unrolled nest, the scope of each copy. Their values hold the row in
        # registers.
        self._rows: dict[Axes, list[DeviceScope]] = {}
        # The writes of column reductions whose partial results stay in registers through all the
        # serial iterations, with one value for each unrolled copy.
        self._partials = [
            (sweep.axes, write)
            for sweep, write in find_partial_writes(self._region)
            if sweep.axes and schedule.inner[sweep.axes].is_unrolled
        ]

    def emit(self, scope: DeviceScope, block_index: Register) -> None:
        schedule, outer = self._schedule, self._region.outer
        (lanes, copies, _), teams = schedule.outer, schedule.threads // schedule.group_size
        element = _choose_counter_type(outer)
        first = as_integer(block_index, element) * (teams * copies)
        first += as_integer(self._team.group_index, element)
        is_in_range = _is_evenly_divisible(outer, lanes, teams * copies)
        rows = [
            _enter(scope, outer, lanes, first + copy_index * teams, is_in_range)
            for copy_index in range(copies)
        ]
        if schedule.kind == "pointwise":
            return _write(rows, self._region.sweeps[0])
        (row,) = rows
        starts = [
            scope.code.make_constant(
                0, get_register_type(write.value.dtype), self._get_vector_width(row, axes)
            )
            for axes, write in self._partials
            for _ in range(schedule.inner[axes].unroll_factor)
        ]
        finals = iter(self._emit_serial_loops(row, self._region.serial, starts))
        for axes, write in self._partials:
            for copy in self._enter_unrolled_copies(row, axes):
                copy.values[write.value] = next(finals)
                copy.write_all([write])

    def _get_vector_width(self, row: DeviceScope, axes: Axes) -> int:
        return row.lanes * self._schedule.inner[axes].lanes

    def _emit_serial_loops(
        self, scope: DeviceScope, axes: Sequence[Axis], carried: list[Register]
    ) -> list[Register]:
        if not axes:
            return self._emit_row(scope, carried)
        # All groups of a block synchronize at barriers, so all use the maximum trip count.
        trip_count = scope.emit_scalar_index(get_trip_count(axes[:1]))
        with scope.code.emit_loop(0, trip_count, 1, carried) as loop:
            inner = _enter(scope, (axes[0],), 1, loop.counter, is_size(axes[0].extent))
            loop.carried = self._emit_serial_loops(inner, axes[1:], loop.carried)
        return loop.carried

    def _emit_row(self, row: DeviceScope, carried: list[Register]) -> list[Register]:
        if self._schedule.owner is not None:
            self._emit_scatter(row, self._schedule.owner)
            return carried
        tilings = self._schedule.inner.items()
        self._rows = {
            axes: self._enter_unrolled_copies(row, axes)
            for axes, tiling in tilings
            if tiling.is_unrolled
        }
        slots = [(copy, write) for axes, write in self._partials for copy in self._rows[axes]]
        for (copy, write), value in zip(slots, carried, strict=True):
            copy.values[write.target] = value
        register_writes = {write for _, write in self._partials}
        for sweep in self._region.sweeps:
            writes = tuple(write for write in sweep.writes if write not in register_writes)
            self._emit_sweep(row, Sweep(sweep.axes, sweep.folds, writes), sweep.needs)
        updated = [copy.values[write.value].splat(copy.lanes) for copy, write in slots]
        if row.is_active is None:
            return updated
        return [row.is_active.select(new, old) for new, old in zip(updated, carried, strict=True)]

    def _emit_scatter(self, row: DeviceScope, owner: Axis) -> None:
        """Emits the writes whose destination hashes to this thread's position along `owner`.

        One thread then performs all writes to an element, in order, so no atomics are needed.
        """
        (sweep,) = self._region.sweeps
        target = sweep.writes[0].target
        destination = substitute(target.access.offset, dict.fromkeys(self._region.outer, 0))
        offset = row.emit_scalar_index(
            destination, [row.evaluate_term(operand) for operand in target.operands]
        )
        unused_bits = 33 - int(get_upper_bound(owner.extent)).bit_length()
        owner_index = (as_integer(offset, "i32") * _HASH_FACTOR).emit_binary("lshr", unused_bits)
        with row.code.emit_if(owner_index.eq(as_integer(row.positions[owner], "i32"))):
            _write([row], sweep)

    def _enter_unrolled_copies(self, row: DeviceScope, axes: Axes) -> list[DeviceScope]:
        (lanes, copies, _), team = self._schedule.inner[axes], self._team
        min_vector_count = get_lower_bound(multiply_indices(count_vectors(axes, lanes)))
        return [
            _enter(row, axes, lanes, team.member + start, start + team.size <= min_vector_count)
            for start in range(0, copies * team.size, team.size)
        ]

    def _emit_sweep(self, row: DeviceScope, sweep: Sweep, needs: list[Term]) -> None:
        if not sweep.axes:
            return self._emit_scalar_sweep(row, sweep)
        row.hoist(needs)
        self._wait_for_readers(sweep)
        tiling, copies = self._schedule.inner[sweep.axes], self._rows.get(sweep.axes)
        for copy in copies or ():
            copy.values.update(row.values)
        folds = self._create_accumulators(sweep, tiling, (copies or [row])[0])
        # A vector is reduced to one value first, unless the reduction carries indices.
        width = self._get_vector_width(row, sweep.axes)
        states = [
            accumulator.start(row.code, width if accumulator.term.operands[1:] else row.lanes)
            for accumulator in folds
        ]
        if copies:
            states = self._emit_step(copies, sweep, needs, folds, states)
        else:
            states = self._emit_sweep_loop(row, sweep, needs, folds, states)
        for accumulator, state in zip(folds, states, strict=True):
            if not is_scan(accumulator.term):
                combined = self._team.combine(
                    accumulator, accumulator.narrow_state(state, row.lanes)
                )
                row.values[accumulator.term] = accumulator.extract_result(combined)

    def _create_accumulators(
        self, sweep: Sweep, tiling: ThreadTiling, scope: DeviceScope
    ) -> list[Accumulator]:
        """Returns accumulators for `sweep`, scans first. Uncached earlier scans are recomputed."""
        scans = [
            term for term in sweep.iterate_terms() if is_scan(term) and term not in scope.values
        ]
        reductions = [term for term in sweep.folds if not is_scan(term)]
        chain = get_upper_bound(get_trip_count(sweep.axes)) / (self._team.size * tiling.lanes)
        return [
            Accumulator(term, tiling.unroll_factor if tiling.is_unrolled else chain)
            for term in scans + reductions
        ]

    def _emit_scalar_sweep(self, row: DeviceScope, sweep: Sweep) -> None:
        """Emits a `sweep` with no axes. All threads of the group compute, and the first writes."""
        for fold in sweep.folds:
            row.values[fold] = row.evaluate_term(fold.operands[-1])
        row.hoist(sweep.needs)
        self._wait_for_readers(sweep)
        writer = row.add_predicate(self._team.member.eq(0) if self._team.size > 1 else None)
        writer.write_all(sweep.writes)

    def _wait_for_readers(self, sweep: Sweep) -> None:
        """Emits a barrier if `sweep` overwrites memory that other threads may still read."""
        accesses = [write.target.access for write in sweep.writes]
        written = {access.buffer for access in accesses if not access.during}
        read = (
            term.op for other_sweep in self._region.sweeps for term in other_sweep.iterate_terms()
        )
        if self._team.size > 1 and any(
            isinstance(op, Load) and op.buffer in written for op in read
        ):
            self._block.emit_barrier()

    def _emit_sweep_loop(
        self,
        row: DeviceScope,
        sweep: Sweep,
        needs: list[Term],
        folds: list[Accumulator],
        states: list[State],
    ) -> list[State]:
        (lanes, copies, _), team = self._schedule.inner[sweep.axes], self._team
        element, step = _choose_counter_type(sweep.axes), team.size * copies
        counts = [
            as_integer(row.emit_scalar_index(count), element)
            for count in count_vectors(sweep.axes, lanes)
        ]
        stop, is_in_range = (
            math.prod(counts[1:], start=counts[0]),
            _is_evenly_divisible(sweep.axes, lanes, step),
        )
        with row.code.emit_loop(0, stop, step, flatten_groups(states)) as loop:
            first = loop.counter + as_integer(team.member, element)
            starts = range(0, step, team.size)
            scopes = [
                _enter(row, sweep.axes, lanes, first + start, is_in_range) for start in starts
            ]
            next_states = self._emit_step(
                scopes, sweep, needs, folds, unflatten_groups(loop.carried, states)
            )
            loop.carried = flatten_groups(next_states)
        return unflatten_groups(loop.carried, states)

    def _emit_step(
        self,
        scopes: list[DeviceScope],
        sweep: Sweep,
        needs: list[Term],
        folds: list[Accumulator],
        states: list[State],
    ) -> list[State]:
        next_states = []
        for accumulator, state in zip(folds, states, strict=True):
            term = accumulator.term
            operands = [
                [scope.evaluate_term(operand).splat(scope.lanes) for operand in term.operands]
                for scope in scopes
            ]
            for scope, values in zip(scopes, operands, strict=True):
                if is_scan(term):
                    # Inactive threads are last in the group, so they affect no valid element.
                    scope.values[term], carry = self._team.scan(accumulator, state[0], values[0])
                    state = [carry]
                else:
                    state = accumulator.update(state, values, scope.is_active)
            next_states.append(state)
        for scope in scopes:
            scope.hoist(needs)
        _write(scopes, sweep)
        return next_states
