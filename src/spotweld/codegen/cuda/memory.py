"""Reads and writes global memory, with the widest access that each index allows."""

from __future__ import annotations

import copy
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

from spotweld.codegen.cuda.assumptions import MAX_ACCESS_BYTES, MAX_LANES, Assumptions
from spotweld.codegen.cuda.threads import build_vector
from spotweld.codegen.elements import from_memory, get_memory_type, to_memory
from spotweld.codegen.indices import IndexEmitter, can_compute_in_32_bits
from spotweld.codegen.llvm import Function, Register, format_type, get_bit_width
from spotweld.codegen.scope import Scope, combine_conditions
from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Failure
from spotweld.index.expr import Index, Variable
from spotweld.kernel.regions import Write
from spotweld.kernel.terms import Buffer, Load, Term

GLOBAL = "ptr addrspace(1)"
_VECTOR_ACCESS = re.compile(r"((?:load|store) <\d+ x (\w+)>.*addrspace\(1\) %\w+, align )\d+")


def remove_alignment(source: str) -> str:
    """Returns `source` with element alignment on vector accesses, which LLVM then splits."""
    return _VECTOR_ACCESS.sub(lambda match: f"{match[1]}{get_bit_width(match[2]) // 8}", source)


class Buffers(NamedTuple):
    addresses: dict[Buffer, Register]
    written: set[Buffer]
    aligned: set[Buffer]  # Collects the buffers that must be aligned for 128-bit accesses.


class DeviceScope(Scope):
    """A scope of one GPU thread, whose positions are always in range.

    A thread past the end repeats the last element and is inactive: it reads, but never writes.
    """

    def __init__(
        self,
        code: Function,
        symbols: dict[Variable, Register],
        buffers: Buffers,
        assumptions: Assumptions,
    ):
        super().__init__(code, symbols)
        self._buffers, self._assumptions = buffers, assumptions
        self.is_active: Register | None = None

    def add_predicate(self, condition: Register | None) -> Self:
        inner = copy.copy(self)
        inner.values, inner.is_active = (
            dict(self.values),
            combine_conditions((self.is_active, condition)),
        )
        return inner

    def fail(self, failure: Failure, details: Sequence[Register] = ()) -> None:
        """Emits a device-side assertion, which a later CUDA call reports, as in eager."""
        code = self.code
        # Its text is fixed, so it cannot name the values.
        text = failure.message.format(index="i", unwrapped="i", size="n")
        message, origin = _define_string(code, text), _define_string(code, "spotweld")
        with code.emit_if(self.is_active or code.make_constant(1, "i1")):
            line, character_bytes = code.make_constant(0, "i32"), code.make_constant(1)
            code.call("__assertfail", [message, origin, line, origin, character_bytes])

    def emit_scalar_index(self, index: Index, lookups: Sequence[Register] = ()) -> Register:
        variables = self._bind_variables(index, [lookup.extract_lane(0) for lookup in lookups])
        element = "i32" if can_compute_in_32_bits(index) else "i64"
        return IndexEmitter(self.code, element, variables).emit(index)

    def index(self, index: Index, lookups: Sequence[Register] = ()) -> Register:
        is_scalar = self.step(index, lookups) == 0
        return (
            self.emit_scalar_index(index, lookups) if is_scalar else super().index(index, lookups)
        )

    def is_nonnegative(self, index: Index, lookups: Sequence[Register] = ()) -> Register:
        """Emits `index >= 0`, as a scalar if the result is uniform across a vector's lanes."""
        step = self.step(index, lookups)
        if step in (1, -1):
            edge = index if step == 1 else index + 1
            if self._assumptions.try_assume_divisible(self.lanes, edge, self.vector_axis):
                return self.emit_scalar_index(index, lookups) >= 0
        return self.index(index, lookups) >= 0

    def load(self, term: Term) -> Register:
        access, lookups = term.access, [self.values[operand] for operand in term.operands]
        in_bounds = combine_conditions(
            self.is_nonnegative(margin, lookups) for margin in access.margins
        )
        step = self.step(access.offset, lookups)
        if step == 0:
            raw = self._read(
                access,
                self.emit_scalar_index(access.offset, lookups),
                in_bounds and in_bounds.any(),
            )
        elif step == 1 and (in_bounds is None or in_bounds.lanes == 1):
            raw = self._read(
                access, self.emit_scalar_index(access.offset, lookups), in_bounds, self.lanes
            )
        else:
            offsets = self.index(access.offset, lookups)
            raw = build_vector(
                [
                    self._read(
                        access,
                        offsets.extract_lane(lane),
                        in_bounds and in_bounds.extract_lane(lane),
                    )
                    for lane in range(self.lanes)
                ]
            )
        return from_memory(raw, term.dtype)

    def _read(
        self, access: Load, offset: Register, in_bounds: Register | None, lanes: int = 1
    ) -> Register:
        address, element = (
            self._compute_address(access, offset),
            get_memory_type(access.buffer.dtype),
        )
        if in_bounds is not None:
            # Without a branch, all of a thread's loads can be issued at once.
            address = in_bounds.select(address, _define_zero_buffer(self.code))
        # This lets a load use the read-only cache, and move ahead of stores.
        metadata = "" if access.buffer in self._buffers.written else ", !invariant.load !{}"
        alignment = self._infer_alignment(access, lanes)
        load_operands = f"{format_type(element, lanes)}, {address}, align {alignment}"
        return self.code.assign(f"load {load_operands}{metadata}", element, lanes)

    def write_all(self, writes: Sequence[Write]) -> None:
        """Emits `writes` if the thread is active. Their terms must already be evaluated."""
        if writes:
            with self.code.emit_if(self.is_active or self.code.make_constant(1, "i1")):
                for write in writes:
                    self._write(write)

    def _write(self, write: Write) -> None:
        code, access = self.code, write.target.access
        lookups = [self.values[operand] for operand in write.target.operands]
        value = to_memory(self.values[write.value], write.value.dtype)
        mask = None if get_constant_value(write.mask) else self.values[write.mask]
        if self.step(access.offset, lookups) == 1 and (mask is None or mask.lanes == 1):
            stores = [
                (self.emit_scalar_index(access.offset, lookups), value.splat(self.lanes), mask)
            ]
        else:
            offsets = self.index(access.offset, lookups)
            stores = [
                (
                    offsets.extract_lane(lane),
                    value.extract_lane(lane),
                    mask and mask.extract_lane(lane),
                )
                for lane in range(self.lanes)
            ]
        for offset, stored_value, condition in stores:
            address, alignment = (
                self._compute_address(access, offset),
                self._infer_alignment(access, stored_value.lanes),
            )
            if condition is None:
                code.store(address, stored_value, alignment)
                continue
            with code.emit_if(condition):
                code.store(address, stored_value, alignment)

    def _compute_address(self, access: Load, offset: Register) -> Register:
        base = self._buffers.addresses[access.buffer]
        return self.code.compute_address(base, get_memory_type(access.buffer.dtype), offset)

    def _infer_alignment(self, access: Load, lanes: int) -> int:
        elements = 1
        if self.vector_axis is not None:
            elements = self._assumptions.infer_alignment(access, self.vector_axis, lanes)
        if elements > 1:
            self._buffers.aligned.add(access.buffer)
        return elements * access.buffer.dtype.bytes


def _define_zero_buffer(code: Function) -> Register:
    """Defines the zero buffer that out-of-bounds loads read instead, and returns its address."""
    array = f"[{MAX_LANES} x i64] zeroinitializer, align {MAX_ACCESS_BYTES}"
    code.module.definitions["zeros"] = f"@zeros = internal addrspace(1) global {array}"
    return Register(code, "@zeros", GLOBAL)


def _define_string(code: Function, text: str) -> Register:
    data = text.encode() + b"\0"
    name, escaped = f"text{zlib.crc32(data):x}", "".join(f"\\{byte:02x}" for byte in data)
    array = f'[{len(data)} x i8] c"{escaped}"'
    code.module.definitions[name] = f"@{name} = internal addrspace(1) constant {array}"
    return Register(code, f"@{name}", GLOBAL).convert("addrspacecast", "ptr")
