"""Evaluates terms inside a nest of loops, each at the outermost level where it can be."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Self

from spotweld.codegen.elements import get_register_type
from spotweld.codegen.indices import IndexEmitter, as_integer, can_compute_in_32_bits
from spotweld.codegen.llvm import Function, Register
from spotweld.codegen.pointwise import emit_map
from spotweld.graph.dtypes import bool_
from spotweld.graph.nodes import Constant, Failure, Iota, Map
from spotweld.index.algebra import get_stride
from spotweld.index.expr import Axis, Index, Variable
from spotweld.index.shapes import get_lookups
from spotweld.kernel.terms import Load, Term, walk


class Scope:
    """The loops entered so far, of which at most one runs over the lanes of a vector.

    A term that depends on that loop is a vector; any other is a scalar. Targets subclass this
    to implement loads and error reporting.
    """

    def __init__(self, code: Function, symbols: dict[Variable, Register]):
        self.code = code
        # For the vector's axis, the position of its first lane.
        self.positions = symbols
        self.values: dict[Term, Register] = {}
        self.vector_axis: Axis | None = None
        self.lanes = 1
        self.mask: Register | None = None  # The active lanes, or None if all are active.

    def load(self, term: Term) -> Register:
        raise NotImplementedError

    def fail(self, failure: Failure, details: Sequence[Register] = ()) -> None:
        """Reports `failure`. For a failed bounds check, `details` are the index and the size."""
        raise NotImplementedError

    def enter(
        self, axis: Axis, position: Register, lanes: int = 1, mask: Register | None = None
    ) -> Self:
        """Returns the scope inside a loop over `axis`, which is the vector axis if `lanes` > 1."""
        inner = copy.copy(self)
        inner.positions, inner.values = self.positions | {axis: position}, dict(self.values)
        if lanes > 1:
            inner.vector_axis, inner.lanes, inner.mask = axis, lanes, mask
        return inner

    def hoist(self, roots: Iterable[Term]) -> None:
        """Evaluates each dependency of `roots` that is invariant in the loops not yet entered."""
        self._evaluate(walk(roots, self.values))

    def _evaluate(self, terms: Iterable[Term]) -> None:
        for term in terms:
            if self.positions.keys() >= term.axes and term not in self.values:
                self.values[term] = self._compute(term)

    def evaluate_term(self, term: Term) -> Register:
        if term not in self.values:
            self.hoist((term,))
        return self.values[term]

    def _compute(self, term: Term) -> Register:
        op, operands = term.op, [self.values[operand] for operand in term.operands]
        if isinstance(op, Map):
            if op.failure and op.name == "require_index":
                is_valid, index, size = operands
                return self._require(op.failure, is_valid, index, index.make_constant(0), size)
            if op.failure:
                return self._require(op.failure, *operands)
            return emit_map(op.name, operands, term.operands[-1].dtype, term.dtype)
        if isinstance(op, Load):
            return self.load(term)
        if isinstance(op, Constant):
            return self.code.make_constant(op.value, get_register_type(term.dtype))
        assert isinstance(op, Iota), f"{op} must be evaluated by its sweep"
        if term.dtype is bool_:
            return self.is_nonnegative(op.expression, operands)
        return as_integer(self.index(op.expression, operands), get_register_type(term.dtype))

    def _require(
        self,
        failure: Failure,
        is_valid: Register,
        value: Register,
        fallback: Register,
        size: Register | None = None,
    ) -> Register:
        """Returns `value` where `is_valid`. Elsewhere reports `failure` and returns `fallback`.

        The select is in a cold branch, so that the hot path does not depend on the comparison.
        """

        def emit_failure_path() -> Register:
            fails = ~is_valid & self.mask if self.mask and is_valid.lanes > 1 else ~is_valid
            with self.code.emit_if(fails.any()):
                self.fail(failure, _extract_first_failure(fails, (value, size)) if size else ())
            return is_valid.select(value, fallback)

        value = value.splat(max(is_valid.lanes, value.lanes, fallback.lanes))
        return self.code.emit_if_value((~is_valid).any(), emit_failure_path, value, rare=True)

    def make_lane_indices(self, element: str = "i32") -> Register:
        return self.code.make_vector(range(self.lanes), element)

    def _bind_variables(
        self, index: Index, lookups: Sequence[Register]
    ) -> dict[Variable, Register]:
        return self.positions | {lookup: lookups[lookup.number] for lookup in get_lookups((index,))}

    def emit_scalar_index(self, index: Index, lookups: Sequence[Register] = ()) -> Register:
        """Emits the value of `index` in the first lane."""
        scalars = [lookup.extract_lane(0) for lookup in lookups]
        return IndexEmitter(self.code, "i64", self._bind_variables(index, scalars)).emit(index)

    def index(self, index: Index, lookups: Sequence[Register] = ()) -> Register:
        """Emits the value of `index` in every lane, in the narrowest safe integer type."""
        values = self._bind_variables(index, lookups)
        if self.step(index, lookups) == 0:
            return IndexEmitter(self.code, "i64", values).emit(index)
        element = "i32" if can_compute_in_32_bits(index) else "i64"
        if self.vector_axis is not None:
            start = as_integer(values[self.vector_axis], element)
            values[self.vector_axis] = start + self.make_lane_indices(element)
        return IndexEmitter(self.code, element, values).emit(index)

    def step(self, index: Index, lookups: Sequence[Register] = ()) -> Index | None:
        """Returns the stride of `index` between adjacent lanes, or None if it varies."""
        if any(lookups[lookup.number].lanes > 1 for lookup in get_lookups((index,)) if lookups):
            return None
        return 0 if self.vector_axis is None else get_stride(index, self.vector_axis)

    def is_nonnegative(self, index: Index, lookups: Sequence[Register] = ()) -> Register:
        step = self.step(index, lookups)
        if step not in (1, -1):
            return self.index(index, lookups) >= 0
        first = self.emit_scalar_index(index, lookups)
        return self.emit_prefix_mask(first + 1) if step == -1 else ~self.emit_prefix_mask(-first)

    def emit_prefix_mask(self, count: Register, lanes: int = 0) -> Register:
        """Returns the mask of the first `count` lanes, clamping `count` for a narrow compare."""
        lanes = lanes or self.lanes
        clamped = count.call_intrinsic("smax", 0).call_intrinsic("smin", lanes)
        element = "i8" if lanes > 16 else "i32"
        return self.code.make_vector(range(lanes), element) < clamped.convert("trunc", element)


def _extract_first_failure(fails: Register, values: Sequence[Register]) -> list[Register]:
    """Extracts from each of `values` the first lane in which `fails` is true."""
    if fails.lanes == 1:
        return [value.extract_lane(0) for value in values]
    lane_indices = fails.select(fails.code.make_vector(range(fails.lanes), "i32"), fails.lanes)
    lane = fails.code.call(f"llvm.vector.reduce.umin.{lane_indices.mangled}", [lane_indices], "i32")
    return [value.extract_lane(lane) for value in values]


def combine_conditions(conditions: Iterable[Register | None]) -> Register | None:
    present = sorted(filter(None, conditions), key=lambda value: value.lanes)
    return reduce(Register.__and__, present) if present else None
