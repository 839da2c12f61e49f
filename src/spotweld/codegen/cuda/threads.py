"""Passes values between the threads of a block: by shuffles within a warp, else shared memory.

Every thread of the block must execute each of these operations, so threads that have no element
repeat the last one instead of exiting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate

from spotweld.codegen.cuda.device import WARP
from spotweld.codegen.folds import Accumulator, State
from spotweld.codegen.llvm import Function, Register, get_bit_width

_SHARED = "ptr addrspace(3)"


def build_vector(lanes: Sequence[Register]) -> Register:
    """Builds a vector from the scalars in `lanes`."""
    if len(lanes) == 1:
        return lanes[0]
    vector = Register(lanes[0].code, "poison", lanes[0].element, len(lanes))
    for index, lane in enumerate(lanes):
        insertion = f"insertelement {vector}, {lane}, i32 {index}"
        vector = vector.code.assign(insertion, lane.element, len(lanes))
    return vector


class Block:
    """One thread's view of its block."""

    def __init__(self, code: Function, threads: int):
        self.code, self.threads = code, threads
        self.thread = code.call("llvm.nvvm.read.ptx.sreg.tid.x", [], "i32")
        self.shared_bytes = 0

    def emit_barrier(self) -> None:
        self.code.call(
            "llvm.nvvm.barrier.cta.sync.aligned.all", [self.code.make_constant(0, "i32")]
        )

    def shuffle(self, value: Register, source: Register) -> Register:
        """Returns `value` from thread `source` of this warp."""
        code, bits = self.code, get_bit_width(value.element)
        if value.lanes > 1:
            return build_vector(
                [self.shuffle(value.extract_lane(lane), source) for lane in range(value.lanes)]
            )
        if value.is_float:
            moved = self.shuffle(value.convert("bitcast", f"i{bits}"), source)
            return moved.convert("bitcast", value.element)
        if bits == 64:
            low, high = (
                self.shuffle(half.convert("trunc", "i32"), source).convert("zext", "i64")
                for half in (value, value >> 32)
            )
            return low | high << 32
        full_mask, last = code.make_constant(-1, "i32"), code.make_constant(WARP - 1, "i32")
        arguments = [full_mask, value.convert("zext", "i32"), source & WARP - 1, last]
        moved = code.call("llvm.nvvm.shfl.sync.idx.i32", arguments, "i32")
        return moved.convert("trunc", value.element)

    def allocate_shared_arrays(self, elements: Sequence[str], count: int) -> list[SharedArray]:
        """Allocates shared arrays. They alias all earlier ones, so uses need a barrier between."""
        declaration = "@shared = external addrspace(3) global [0 x i8], align 16"
        self.code.module.definitions["shared"] = declaration
        base, arrays, used = Register(self.code, "@shared", _SHARED), [], 0
        for element in elements:
            arrays.append(SharedArray(self.code.compute_address(base, "i8", used), element))
            used += count * max(get_bit_width(element) // 8, 1)
        self.shared_bytes = max(self.shared_bytes, used)
        return arrays

    def exchange(self, state: State, sources: Sequence[Register]) -> list[State]:
        """Returns `state` from each of `sources`, which are thread indices in this block."""
        scalars = [value.extract_lane(lane) for value in state for lane in range(value.lanes)]
        arrays = self.allocate_shared_arrays([scalar.element for scalar in scalars], self.threads)
        for array, scalar in zip(arrays, scalars, strict=True):
            array.write(self.thread, scalar)
        self.emit_barrier()
        states = []
        for source in sources:
            read = (array.read(source) for array in arrays)
            states.append(
                [build_vector([next(read) for _ in range(value.lanes)]) for value in state]
            )
        self.emit_barrier()
        return states


class SharedArray:
    def __init__(self, start: Register, element: str):
        self._start, self._element = start, element
        self._stored = "i8" if element == "i1" else element

    def write(self, position: Register, scalar: Register) -> None:
        code = scalar.code
        address = code.compute_address(self._start, self._stored, position)
        code.store(address, scalar.convert("zext", self._stored))

    def read(self, position: Register) -> Register:
        code = position.code
        stored = code.load(code.compute_address(self._start, self._stored, position), self._stored)
        return stored.convert("trunc", self._element)


class ThreadGroup:
    """The `size` threads that share a row. Their indices in the block are `stride` apart."""

    def __init__(self, block: Block, size: int, stride: int):
        self._block, self.size, self._stride = block, size, stride
        thread = block.thread
        self.member = (thread >> stride.bit_length() - 1) & size - 1
        self.group_index = thread >> size.bit_length() - 1 if stride == 1 else thread & stride - 1
        self._leader = thread & ~((size - 1) * stride)

    def combine(self, accumulator: Accumulator, state: State) -> State:
        """Reduces `state` across the group in a fixed order. All members get the same result."""
        in_warp = min(self.size, max(WARP // self._stride, 1))
        state = self._reduce_butterfly(accumulator, state, in_warp)
        if (warps := self.size // in_warp) > 1:
            # Each warp now has one state. Its members divide the fetching of the other warps'
            # states, and read from different banks.
            fetchers, gap = min(in_warp, warps), in_warp * self._stride
            first = self._leader + (self.member & fetchers - 1) * (gap + self._stride)
            sources = [first + warp * gap for warp in range(0, warps, fetchers)]
            state = reduce(accumulator.merge, self._block.exchange(state, sources))
            state = self._reduce_butterfly(accumulator, state, fetchers)
        if in_warp > 1 and state[0].is_float and accumulator.term.fold.row.selects:
            # Which zero or NaN survives depends on the order of the operands.
            state = [self._block.shuffle(value, self._leader) for value in state]
        return state

    def _reduce_butterfly(self, accumulator: Accumulator, state: State, members: int) -> State:
        for distance in _list_powers_of_two(members):
            partner = self._block.thread ^ distance * self._stride
            state = accumulator.merge(
                state, [self._block.shuffle(value, partner) for value in state]
            )
        return state

    def scan(
        self, accumulator: Accumulator, carry: Register, value: Register
    ) -> tuple[Register, Register]:
        """Returns this thread's inclusive scan of `value`, and the group's updated `carry`.

        The members are adjacent threads. The lanes are scanned too, unless `carry` is a vector.
        """

        def merge_values(earlier: Register, later: Register) -> Register:
            return accumulator.merge([earlier], [later])[0]

        prefixes = (
            [value]
            if carry.lanes > 1
            else [value.extract_lane(lane) for lane in range(value.lanes)]
        )
        prefixes = list(accumulate(prefixes, merge_values))
        before, carry = self._emit_exclusive_scan(merge_values, carry, prefixes[-1])
        return build_vector([merge_values(before, prefix) for prefix in prefixes]), carry

    def _emit_exclusive_scan(
        self,
        merge_values: Callable[[Register, Register], Register],
        carry: Register,
        value: Register,
    ) -> tuple[Register, Register]:
        if self.size == 1:
            return carry, merge_values(carry, value)
        block, width = self._block, min(self.size, WARP)
        lane = self.member & width - 1
        for distance in _list_powers_of_two(width):
            earlier = block.shuffle(value, block.thread - distance)
            value = (lane >= distance).select(merge_values(earlier, value), value)
        ends = [self._leader + member for member in range(width - 1, self.size, width)]
        if self.size > WARP:
            totals = [state[0] for state in block.exchange([value], ends)]
        else:
            totals = [block.shuffle(value, ends[0])]
        before = carry
        for warp, total in enumerate(totals):
            before = (self.member >= warp * WARP).select(carry, before) if warp else before
            carry = merge_values(carry, total)
        neighbour = block.shuffle(value, block.thread - 1)
        return (lane > 0).select(merge_values(before, neighbour), before), carry


def _list_powers_of_two(stop: int) -> list[int]:
    return [1 << exponent for exponent in range(stop.bit_length() - 1)]
