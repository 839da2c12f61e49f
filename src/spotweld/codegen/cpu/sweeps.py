"""Emits the loops of one sweep, with its accumulators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.prefetch import emit_prefetch, plan_prefetches
from spotweld.codegen.cpu.routines.sorting import sort_row
from spotweld.codegen.cpu.schedule import Schedule, has_lanes
from spotweld.codegen.cpu.transposes import Transpose
from spotweld.codegen.elements import get_memory_type
from spotweld.codegen.folds import Accumulator
from spotweld.codegen.llvm import Register, flatten_groups, unflatten_groups
from spotweld.index.expr import Axis, Index, get_lower_bound, get_upper_bound
from spotweld.kernel.loops import is_scan
from spotweld.kernel.regions import Sweep, get_trip_count
from spotweld.kernel.sorting import SortOperands
from spotweld.kernel.terms import Term, is_sort

# Emits one iteration: takes the scope and the loop-carried values, and returns the next ones.
Step = Callable[[HostScope, list[Register]], list[Register]]
Span = tuple[Register, Register]


def _get_loop_widths(extent: Index, lanes: tuple[int, int]) -> list[int]:
    """Returns `lanes` (main loop, masked loop), with 0 for a loop that `extent` never enters."""
    main, remainder = lanes
    return [main, 0 if main and isinstance(extent, int) and extent % main == 0 else remainder]


def emit_vector_loops(
    scope: HostScope,
    axis: Axis,
    span: Span | None,
    lanes: tuple[int, int],
    step: Step,
    carried: list[list[Register]],
    may_repeat: bool = False,
) -> list[list[Register]]:
    """Emits a loop of full vectors and then a masked one, each with separate `carried` values.

    `span` limits them to part of `axis`, and must start at a multiple of the lane count. With
    `may_repeat`, the last vector is shifted back to end with the axis, and needs no mask.
    """
    code, (main, remainder) = scope.code, _get_loop_widths(axis.extent, lanes)
    start, stop = span or (code.make_constant(0), scope.emit_scalar_index(axis.extent))
    middle = _round_down(stop, main) if main and remainder else stop if main else start
    results = list(carried)
    for loop_index, (width, first, last) in enumerate(
        ((main, start, middle), (remainder, middle, stop))
    ):
        if not width or (
            first.constant_value is not None and first.constant_value == last.constant_value
        ):
            continue
        is_unmasked = loop_index == 0 or (isinstance(axis.extent, int) and axis.extent % width == 0)
        with code.emit_loop(first, last, width, carried[loop_index]) as loop:
            position, mask = loop.counter, None
            if not is_unmasked and may_repeat and get_lower_bound(axis.extent) >= width:
                position = position.call_intrinsic("smin", stop - width)
            elif not is_unmasked:
                mask = scope.emit_prefix_mask(stop - position, width)
            loop.carried = step(scope.enter(axis, position, width, mask), loop.carried)
        results[loop_index] = loop.carried
    return results


def emit_chained_loops(
    scope: HostScope, axis: Axis, span: Span | None, lanes: int, step: Step, carried: list[Register]
) -> list[Register]:
    """Emits a main and a masked vector loop, passing `carried` through both in sequence."""
    start, stop = span or (scope.code.make_constant(0), scope.emit_scalar_index(axis.extent))
    middle = _round_down(stop, lanes) if _get_loop_widths(axis.extent, (lanes, lanes))[1] else stop
    carried = emit_vector_loops(scope, axis, (start, middle), (lanes, 0), step, [carried, []])[0]
    if middle is stop:
        return carried
    return emit_vector_loops(scope, axis, (middle, stop), (0, lanes), step, [[], carried])[1]


def _round_down(count: Register, unit: int) -> Register:
    return count & -unit if unit.bit_count() == 1 else count - count.emit_binary("urem", unit)


class SweepEmitter:
    def __init__(
        self, sweep: Sweep, schedule: Schedule, scope: HostScope, transposes: list[Transpose]
    ):
        self._sweep, self._scope, self._order = sweep, scope, schedule.order
        self._transposes = [transpose for transpose in transposes if transpose.across in sweep.axes]
        # A sweep with no loop leaves its values to later ones, which need the lanes in order.
        leaves_values = not sweep.axes and sweep is not schedule.region.sweeps[-1]
        self._may_reorder_lanes = not (self._transposes or leaves_values)
        is_vector = has_lanes(sweep) and not schedule.lanes_are_rows
        self._lanes = schedule.choose_lane_counts(sweep.axes[-1], (sweep,)) if is_vector else None
        chain = get_upper_bound(get_trip_count(sweep.axes))
        if self._lanes:
            length = get_upper_bound(get_trip_count(sweep.axes[-1:]))
            chain = get_upper_bound(get_trip_count(sweep.axes[:-1])) * (
                length / max(self._lanes) + 1
            )
        along = sweep.axes[-1] if is_vector else scope.vector_axis
        self._prefetches = []
        if along is not None and not schedule.is_small:
            self._prefetches = plan_prefetches(schedule, sweep, along)
        self._accumulators = [Accumulator(fold, chain) for fold in sweep.folds if not is_sort(fold)]
        self._sorts = {fold: SortOperands(*fold.operands) for fold in sweep.folds if is_sort(fold)}

    def emit(self) -> None:
        scope, sweep = self._scope, self._sweep
        widths = (
            _get_loop_widths(sweep.axes[-1].extent, self._lanes) if self._lanes else [scope.lanes]
        )
        starts = [self._start(width) if width else [] for width in widths]
        finals = self._emit_loops(scope, sweep.axes, starts)
        for index, accumulator in enumerate(self._accumulators):
            if is_scan(accumulator.term):
                continue
            states = [self._split_states(carried)[index] for carried in finals if carried]
            narrowest = states[-1][0].lanes
            state = accumulator.narrow_state(states[0], narrowest)
            state = accumulator.merge(state, states[1]) if len(states) > 1 else state
            scope.values[accumulator.term] = accumulator.extract_result(
                accumulator.narrow_state(state, scope.lanes)
            )
        for fold, operands in self._sorts.items():
            self._sort(fold, operands)

    def _sort(self, fold: Term, operands: SortOperands) -> None:
        scope, (destination, *scalars, key) = self._scope, operands
        row, values = (
            scope.emit_pointer(destination.access.buffer, 0),
            list(map(scope.evaluate_term, scalars)),
        )
        sort_row(row, get_memory_type(key.dtype), values, scope.tuning.vector_bits)
        # The loads of the sorted row have the fold as an operand only so as to come after it.
        scope.values[fold] = scope.code.make_constant(0)

    def _start(self, width: int) -> list[Register]:
        # A float64 accumulator is one register wide. An unrolled step is summed in float32 first,
        # which saves most of the conversions.
        narrow = min(width, self._lanes[1]) if self._lanes else width
        code = self._scope.code
        states = (
            accumulator.start(code, narrow if accumulator.is_widened else width)
            for accumulator in self._accumulators
        )
        return flatten_groups(states)

    def _split_states(self, carried: list[Register]) -> list[list[Register]]:
        return unflatten_groups(
            carried, (accumulator.term.operands for accumulator in self._accumulators)
        )

    def _emit_loops(
        self, scope: HostScope, axes: Sequence[Axis], carried: list[list[Register]]
    ) -> list[list[Register]]:
        if not axes:
            return [self._step(scope, carried[0])]
        scope.prepare_loop(self._sweep.needs, self._sweep.writes)
        if self._lanes and len(axes) == 1:
            return emit_vector_loops(scope, axes[0], None, self._lanes, self._step, carried)
        with scope.code.emit_loop(
            0, scope.emit_scalar_index(axes[0].extent), 1, flatten_groups(carried)
        ) as loop:
            results = self._emit_loops(
                scope.enter(axes[0], loop.counter),
                axes[1:],
                unflatten_groups(loop.carried, carried),
            )
            loop.carried = flatten_groups(results)
        return unflatten_groups(loop.carried, carried)

    def _step(self, scope: HostScope, carried: list[Register]) -> list[Register]:
        lane_order = scope.load_pairs(self._sweep) if self._may_reorder_lanes else None
        if self._transposes:
            scope.transposed = {
                transpose.term: transpose.emit_vector_address(scope.positions[transpose.across])
                for transpose in self._transposes
            }
        for prefetch in self._prefetches:
            emit_prefetch(scope, prefetch)
        scope.hoist_in_order(self._order)
        next_carried = []
        for accumulator, state in zip(self._accumulators, self._split_states(carried), strict=True):
            operands = [
                scope.evaluate_term(operand).splat(scope.lanes)
                for operand in accumulator.term.operands
            ]
            if is_scan(accumulator.term) and self._lanes:
                scope.values[accumulator.term], state = accumulator.scan_lanes(state, *operands)
            else:
                state = accumulator.update(state, operands, scope.mask if self._lanes else None)
                if is_scan(accumulator.term):
                    scope.values[accumulator.term] = accumulator.extract_result(state)
            next_carried += state
        for sort_operands in self._sorts.values():
            scope.store(sort_operands.destination, scope.evaluate_term(sort_operands.key))
        scope.write_all(self._sweep.writes, lane_order)
        return next_carried
