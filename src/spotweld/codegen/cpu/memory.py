"""Reads and writes memory with the cheapest vector access that each index allows."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypeVar

from spotweld.codegen.cpu import vectors
from spotweld.codegen.cpu.gathers import PermutedGather, can_permute, gather
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.codegen.elements import (
    cast,
    from_memory,
    get_memory_type,
    round_to_bfloat16,
    to_memory,
)
from spotweld.codegen.llvm import Function, Register
from spotweld.codegen.math import BRANCHING, FACTORS, FUNCTIONS
from spotweld.codegen.pointwise import emit_map
from spotweld.codegen.scope import Scope, combine_conditions
from spotweld.graph.dtypes import bfloat16, float32, int32, uint8
from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Constant, Failure, Map
from spotweld.index.algebra import get_coefficients, get_stride, memoize
from spotweld.index.expr import (
    Axis,
    Index,
    Lookup,
    Variable,
    get_constant_part,
    get_variables,
    hint,
    multiply_indices,
    sum_indices,
)
from spotweld.index.shapes import estimate_stride, get_free_axes, get_lookups
from spotweld.kernel.regions import Sweep, Write
from spotweld.kernel.terms import Buffer, Fold, Load, Term, walk

Access = TypeVar("Access")

_INTERLEAVED = {*FUNCTIONS, *FACTORS} - BRANCHING
_NAN_PROPAGATING_OPS = ("cast", "add", "sub", "mul", "div", "fma", "sqrt", "neg", "abs", "where")


class HostScope(Scope):
    """A scope whose loads and stores are the CPU's, with addresses hoisted out of loops."""

    def __init__(
        self,
        code: Function,
        symbols: dict[Variable, Register],
        buffers: dict[Buffer, Register],
        status: Register,
        failures: list[Failure],
        tuning: Tuning,
    ):
        """A failed check stores its 1-based index in `failures` at `status`.

        An out-of-bounds index and the size of its dimension go in the next two words.
        """
        super().__init__(code, symbols)
        self._status, self._failures, self.tuning = status, failures, tuning
        # Addresses computed in enclosing loops, by buffer and the partial offset that they include.
        self._pointers: dict[tuple[Buffer, Index], Register] = {
            (buffer, 0): pointer for buffer, pointer in buffers.items()
        }
        self._levels: list[frozenset[Variable]] = []
        self._gathers: dict[Term, PermutedGather] = {}
        # Accesses that use a transpose's array instead of memory, with the current vector's
        # address.
        self.transposed: dict[Term, Register] = {}

    def _compute(self, term: Term) -> Register:
        if term.dtype is bfloat16 and term.op == Map("cast") and _has_short_nans(term.operands[0]):
            return round_to_bfloat16(self.values[term.operands[0]])
        if term.op == Map("cast") and term.dtype.bytes == 4 and _is_bit_field(term.operands[0]):
            return cast(self._as_words(term.operands[0]), int32, term.dtype)
        return super()._compute(term)

    def _as_words(self, byte: Term) -> Register:
        """Evaluates `byte` in int32: its bit fields share one widening, and bytes have no shift."""
        if not (isinstance(byte.op, Map) and _is_bit_field(byte)):
            return cast(self.values[byte], uint8, int32)
        return emit_map(byte.op.name, list(map(self._as_words, byte.operands)), int32)

    def hoist(self, roots: Iterable[Term]) -> None:
        terms = list(walk(roots, self.values))
        self._load_records(terms)
        self._evaluate(terms)

    def hoist_in_order(self, order: Sequence[Sequence[Term]]) -> None:
        """Evaluates the terms in `order`, joining copies of an elementary function in one vector.

        LLVM interleaves the parts of that wide vector. In sequence, each copy would be
        latency-bound.
        """
        self._load_records(walk(itertools.chain(*order), self.values))
        for copies in order:
            op = copies[0].op
            if self.lanes > 1 and isinstance(op, Map) and op.name in _INTERLEAVED:
                are_alike = all(term.op == op and term.dtype is float32 for term in copies)
                are_new = len(set(copies)) == len(copies) and self.values.keys().isdisjoint(copies)
                if are_alike and are_new:
                    self._evaluate_together(op.name, copies)
            self._evaluate(walk(copies, self.values))

    def _evaluate_together(self, name: str, terms: Sequence[Term]) -> None:
        lanes, operand_groups = self.lanes, zip(*(term.operands for term in terms), strict=True)
        operands = [
            vectors.concatenate([self.evaluate_term(operand).splat(lanes) for operand in group])
            for group in operand_groups
        ]
        result = emit_map(name, operands, float32)
        for index, term in enumerate(terms):
            self.values[term] = result.shuffle(range(index * lanes, (index + 1) * lanes))

    def _load_records(self, terms: Iterable[Term]) -> None:
        for record in (
            self._group_strided_loads(terms) if self.lanes > 1 and self.mask is None else ()
        ):
            self._load_record(record)

    def _group_strided_loads(self, terms: Iterable[Term]) -> list[list[Term]]:
        """Groups the strided loads in `terms` that together read a contiguous range."""
        direct_loads = {
            (term.op.buffer, term.op.offset): term
            for term in terms
            if isinstance(term.op, Load) and self.positions.keys() >= term.axes
            if not (term.operands or term.op.margins or term.op.during or term in self.transposed)
        }
        return self._find_complete_records(direct_loads)

    def load_pairs(self, sweep: Sweep) -> list[int] | None:
        """Emits the loads of `sweep` if it only maps pairs to pairs, as complex arithmetic does.

        Any lane order is then valid, so this uses the cheapest and returns it. Otherwise returns
        None.
        """
        register = self.tuning.vector_bits // 32
        if self.mask or sweep.folds or self.lanes % register:
            return None
        varying = [term for term in walk(sweep.needs) if self.vector_axis in term.axes]
        loads = [term for term in varying if not isinstance(term.op, Map)]
        pairs = [
            record
            for record in self._group_strided_loads(loads)
            if len(record) == 2 and record[0].dtype.bytes == 4
        ]
        if not pairs or 2 * len(pairs) != len(loads) or not self.values.keys().isdisjoint(varying):
            return None
        if any(len(record) != 2 for record in self._group_strided_writes(sweep.writes)):
            return None
        order = vectors.compute_pair_order(self.lanes, register)
        for pair in pairs:
            self._load_record(pair)
            self.values |= {term: self.values[term].shuffle(order) for term in pair}
        return order

    def _load_record(self, record: Sequence[Term]) -> None:
        access, dtype = record[0].access, record[0].dtype
        start = self.emit_pointer(access.buffer, access.offset)
        members = vectors.load_records(start, get_memory_type(dtype), self.lanes, len(record))
        self.values |= {
            term: from_memory(member, dtype) for term, member in zip(record, members, strict=True)
        }

    def _find_complete_records(
        self, accesses: Mapping[tuple[Buffer, Index], Access]
    ) -> list[list[Access]]:
        """Groups the `accesses` that share a lane stride and cover every offset within it."""
        records, taken = [], set[tuple[Buffer, Index]]()
        for buffer, offset in accesses:
            step = self.step(offset)
            if isinstance(step, int) and 1 < step <= self.tuning.max_record_length:
                keys = [(buffer, offset + member) for member in range(step)]
                if all(key in accesses and key not in taken for key in keys):
                    records.append([accesses[key] for key in keys])
                    taken.update(keys)
        return records

    def fail(self, failure: Failure, details: Sequence[Register] = ()) -> None:
        if failure not in self._failures:
            self._failures.append(failure)
        code, status = self.code, self.code.make_constant(self._failures.index(failure) + 1)
        # Keep the first failure, since later ones may only result from its placeholder value.
        with code.emit_if(code.load(self._status, "i64").eq(0)):
            for index, word in enumerate((status, *details)):
                code.store(code.compute_address(self._status, "i64", index), word)

    def enter(
        self, axis: Axis, position: Register, lanes: int = 1, mask: Register | None = None
    ) -> Self:
        inner = super().enter(axis, position, lanes, mask)
        inner._pointers, inner._gathers = dict(self._pointers), dict(self._gathers)
        inner._levels = [*self._levels, frozenset(self.positions)]
        return inner

    def bind_symbols(self, symbols: Mapping[Variable, Register]) -> Self:
        """Returns a copy of this scope in which `symbols` are also bound."""
        inner = copy.copy(self)
        inner.positions, inner.values = {**self.positions, **symbols}, dict(self.values)
        inner._pointers = dict(self._pointers)
        return inner

    def prepare_loop(self, needs: Sequence[Term], writes: Iterable[Write]) -> None:
        """Hoists values, and the parts of addresses, that the next loop does not change."""
        self.hoist(needs)
        for term in (*walk(needs, self.values), *(write.target for write in writes)):
            if isinstance(term.op, Load) and not term.op.buffer.is_scratch:
                fixed = _extract_invariant_offset(term.op.offset, frozenset(self.positions))
                self._pointers[term.op.buffer, fixed] = self.emit_pointer(term.op.buffer, fixed)
        if (axis := self.vector_axis) is not None:
            for term in walk(needs, self.values):
                if term not in self._gathers and is_resampling(term, axis):
                    self._prepare_gather(term, axis)

    def emit_pointer(
        self, buffer: Buffer, offset: Index, lookups: Sequence[Register] = ()
    ) -> Register:
        """Returns the first lane's address for `offset` in `buffer`."""
        element, shift = get_memory_type(buffer.dtype), get_constant_part(offset)
        key = (buffer, offset - shift)
        address = None if lookups else self._pointers.get(key)
        if address is None:
            address, remaining_offset = self._find_hoisted_address(buffer, offset - shift)
            address = self.code.compute_address(
                address, element, self.emit_scalar_index(remaining_offset, lookups)
            )
            if not lookups:
                self._pointers[key] = address
        return self.code.compute_address(address, element, shift) if shift else address

    def _find_hoisted_address(
        self, buffer: Buffer, offset: Index, without: Axis | None = None
    ) -> tuple[Register, Index]:
        """Returns the innermost hoisted address for `offset`, and the offset that remains."""
        levels = (level for level in reversed(self._levels) if without not in level)
        parts = (_extract_invariant_offset(offset, level) for level in levels)
        hoisted_offset = next((part for part in parts if (buffer, part) in self._pointers), 0)
        return self._pointers[buffer, hoisted_offset], offset - hoisted_offset

    def _emit_lane_addresses(self, access: Load, lookups: Sequence[Register]) -> Register:
        base, remaining_offset = self._find_hoisted_address(
            access.buffer, access.offset, self.vector_axis
        )
        return self.code.compute_address(
            base, get_memory_type(access.buffer.dtype), self.index(remaining_offset, lookups)
        )

    def _is_lane_scratch(self, access: Load) -> bool:
        """Returns whether `access` is to scratch and each lane is a row with separate scratch."""
        return access.buffer.is_scratch and self.vector_axis in access.during

    def load(self, term: Term) -> Register:
        if term in self.transposed:
            raw = self.code.load(self.transposed[term], get_memory_type(term.dtype), self.lanes)
        else:
            raw = self._load(term, [self.values[operand] for operand in term.operands])
        return from_memory(raw, term.dtype)

    def _load(self, term: Term, lookups: Sequence[Register]) -> Register:
        access = term.access
        element, lanes = get_memory_type(access.buffer.dtype), self.lanes
        if self._is_lane_scratch(access):
            return self.code.load(
                self.emit_pointer(access.buffer, access.offset * lanes), element, lanes
            )
        step = self.step(access.offset, lookups)
        if not (isinstance(step, int) and -1 <= step <= self.tuning.max_shuffled_stride):
            return self._load_irregular(term, lookups)
        exists = self._emit_bounds_mask(access.margins, lookups)
        if step == 0:
            exists = (
                combine_conditions((exists, self.mask)) if exists and exists.lanes > 1 else exists
            )
            address = self.emit_pointer(access.buffer, access.offset, lookups)
            return vectors.load(address, element, 1, exists and exists.any())
        mask = combine_conditions((exists, self.mask))
        if step == 1:
            address = self.emit_pointer(access.buffer, access.offset, lookups)
            if mask is not None and mask.lanes == 1:
                # The hardware does not prefetch for masked loads, so load from a dummy address.
                return self.code.load(
                    mask.select(address, self.code.allocate_stack(element, lanes)), element, lanes
                )
            return vectors.load(address, element, lanes, mask)
        if step == -1:
            address = self.emit_pointer(access.buffer, access.offset + 1 - lanes, lookups)
            return vectors.reverse(
                vectors.load(address, element, lanes, mask and vectors.reverse(mask))
            )
        address = self.emit_pointer(access.buffer, access.offset, lookups)
        return vectors.load_every(address, element, lanes, step, mask)

    def _load_irregular(self, term: Term, lookups: Sequence[Register]) -> Register:
        """Loads `term` when its lane stride is large, or unknown until run time."""
        access, code, axis = term.access, self.code, self.vector_axis
        assert axis is not None
        element, (lane_offset, margins) = (
            get_memory_type(term.dtype),
            _extract_lane_parts(term, axis),
        )
        base = self.emit_pointer(access.buffer, access.offset - lane_offset, lookups)
        exists = self._emit_bounds_mask(
            [margin for margin in access.margins if margin not in margins], lookups
        )
        if prepared := self._gathers.get(term):
            return prepared.load(base, element, exists)
        offsets, mask = self._emit_lane_layout(lane_offset, margins, lookups)
        load_mask = combine_conditions((exists, mask))

        def emit_gather() -> Register:
            if is_resampling(term, axis) and can_permute(offsets, element):
                return PermutedGather(offsets, mask).load(base, element, exists)
            return gather(base, offsets, element, load_mask)

        varies = any(axis in operand.axes for operand in term.operands)
        is_regular = isinstance(self.step(lane_offset, lookups), int)
        if varies and not is_resampling(term, axis):
            self._prefetch_next_row(base, lane_offset, term.dtype.bytes)
        if varies or is_regular or estimate_stride(lane_offset, axis) != 1:
            return emit_gather()
        # A roll or a reflection is contiguous in most vectors, and a dynamic stride is often 1. So
        # test for that, and gather only if it fails.
        first = offsets.extract_lane(0)
        is_noncontiguous = offsets.ne(first + self.make_lane_indices(offsets.element)).any()
        start = code.compute_address(base, element, first)
        return code.emit_if_else_value(
            ~is_noncontiguous,
            lambda: vectors.load(start, element, self.lanes, load_mask),
            emit_gather,
        )

    def _prefetch_next_row(self, base: Register, lane_offset: Index, size: int) -> None:
        """Prefetches the next row of a gather that reads most of each row, in no regular order."""
        axis = self.vector_axis
        if axis is None or not isinstance(lane_offset, Lookup):
            return
        if hint(lane_offset.extent) <= 2 * hint(axis.extent):
            # Sizes that occur only in lookups are not parameters of the body.
            length = lane_offset.extent if isinstance(lane_offset.extent, int) else axis.extent
            start = self.code.compute_address(
                base, "i8", self.emit_scalar_index((length + axis) * size)
            )
            vectors.prefetch(start, self.lanes * size)

    def _emit_bounds_mask(
        self, margins: Sequence[Index], lookups: Sequence[Register]
    ) -> Register | None:
        return combine_conditions(self.is_nonnegative(margin, lookups) for margin in margins)

    def _emit_lane_layout(
        self, lane_offset: Index, margins: Sequence[Index], lookups: Sequence[Register]
    ) -> tuple[Register, Register | None]:
        """Returns the lanes' offsets, from `lane_offset`, and their mask, from `margins`."""
        return self.index(lane_offset, lookups), combine_conditions(
            (self._emit_bounds_mask(margins, lookups), self.mask)
        )

    def _prepare_gather(self, term: Term, axis: Axis) -> None:
        """Sets up a permuted gather for `term` before a loop in which its offsets are invariant."""
        lane_offset, margins = _extract_lane_parts(term, axis)
        needed = [term.operands[lookup.number] for lookup in get_lookups((lane_offset, *margins))]
        is_known = self.positions.keys() >= set(get_free_axes((lane_offset, *margins)))
        if is_known and all(operand in self.values for operand in needed):
            lookups = [
                self.values.get(operand, self.code.make_constant(0)) for operand in term.operands
            ]
            offsets, mask = self._emit_lane_layout(lane_offset, margins, lookups)
            if can_permute(offsets, get_memory_type(term.dtype)):
                self._gathers[term] = PermutedGather(offsets, mask)

    def write_all(self, writes: Sequence[Write], order: list[int] | None = None) -> None:
        """Evaluates everything before the first store, since a store may replace what is read.

        `order` is what `load_pairs` returned.
        """
        self.hoist([term for write in writes for term in write.needs])
        for record in self._group_strided_writes(writes):
            values = [to_memory(self.values[write.value], write.value.dtype) for write in record]
            if len(record) == 1:
                (target, _, mask, _), value = record[0], values[0]
                self.store(target, value, None if get_constant_value(mask) else self.values[mask])
                continue
            access, members = record[0].target.access, [value.splat(self.lanes) for value in values]
            if order:
                members = [
                    member.shuffle([*map(order.index, range(self.lanes))]) for member in members
                ]
            vectors.store_records(
                self.emit_pointer(access.buffer, access.offset), members, self.mask
            )

    def _group_strided_writes(self, writes: Sequence[Write]) -> list[list[Write]]:
        """Groups the strided `writes` that fill a contiguous range. Any other is a group of one."""
        direct_writes = {
            (write.target.access.buffer, write.target.access.offset): write
            for write in writes
            if get_constant_value(write.mask) and not write.target.operands
        }
        records = [
            record
            for record in self._find_complete_records(direct_writes)
            if len(record) <= 8 or self.mask is None
        ]
        taken = {write for record in records for write in record}
        return records + [[write] for write in writes if write not in taken]

    def store(self, target: Term, value: Register, write_mask: Register | None = None) -> None:
        access, lookups = target.access, [self.values[operand] for operand in target.operands]
        if target in self.transposed:
            return self.code.store(self.transposed[target], value.splat(self.lanes))
        if self._is_lane_scratch(access):
            address = self.emit_pointer(access.buffer, access.offset * self.lanes)
            return self.code.store(address, value.splat(self.lanes))
        step = self.step(access.offset, lookups)
        if step == 0:
            return vectors.store(
                self.emit_pointer(access.buffer, access.offset, lookups), value, write_mask
            )
        value, mask = value.splat(self.lanes), combine_conditions((write_mask, self.mask))
        if not isinstance(step, int) or (mask and step != 1):
            return vectors.store(self._emit_lane_addresses(access, lookups), value, mask)
        address = self.emit_pointer(access.buffer, access.offset, lookups)
        if step == 1:
            return vectors.store(address, value, mask)
        return vectors.store_every(address, value, step)


def is_resampling(term: Term, along: Axis) -> bool:
    """Returns whether `term` loads at irregular indices that all rows share, as resizing does.

    Adjacent lanes of such a load are seldom far apart.
    """
    varying = [operand for operand in term.operands if along in operand.axes]
    if not isinstance(term.op, Load) or any(operand.axes == term.axes for operand in varying):
        return False
    return bool(varying) or get_stride(term.op.offset, along) is None


def _extract_lane_parts(load: Term, axis: Axis) -> tuple[Index, list[Index]]:
    """Returns the part of `load`'s offset, and its margins, that vary along `axis`."""
    access = load.access
    lookups = get_lookups((access.offset, *access.margins))
    lane_variables = {
        axis,
        *(lookup for lookup in lookups if axis in load.operands[lookup.number].axes),
    }
    lane_offset = sum_indices(
        size * multiply_indices(varying)
        for varying, size in get_coefficients(access.offset).items()
        if any(not lane_variables.isdisjoint(get_variables(atom)) for atom in varying)
    )
    return lane_offset, [
        margin for margin in access.margins if not lane_variables.isdisjoint(get_variables(margin))
    ]


def _is_bit_field(term: Term) -> bool:
    is_extraction = term.op in (Map("and"), Map("shift_right"))
    return term.dtype is uint8 and is_extraction and isinstance(term.operands[1].op, Constant)


def _has_short_nans(root: Term) -> bool:
    """Returns whether `root` is a float32 whose NaNs have zero in their low 16 bits.

    Rounding to bfloat16 then needs no NaN check. The processor's arithmetic generates only such
    NaNs, and propagates those of its operands.
    """

    def get_float32_operands(term: Term) -> Sequence[Term]:
        return term.operands if term.dtype is float32 else ()

    for count, term in enumerate(walk((root,), below=get_float32_operands)):
        is_arithmetic = isinstance(term.op, Map | Fold) and term.op.name in _NAN_PROPAGATING_OPS
        is_float32_result = term.dtype is float32 and (
            is_arithmetic or isinstance(term.op, Constant)
        )
        if count > 64 or (
            term.dtype.is_float and term.dtype is not bfloat16 and not is_float32_result
        ):
            return False
    return root.dtype is float32


@memoize
def _extract_invariant_offset(offset: Index, known: frozenset[Variable]) -> Index:
    """Returns the non-constant summands of `offset` that use only the `known` variables."""
    parts = [
        size * multiply_indices(varying)
        for varying, size in get_coefficients(offset).items()
        if all(get_variables(atom) <= known for atom in varying)
    ]
    return sum_indices(parts) - get_constant_part(offset)
