"""Emits the accumulators of reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from spotweld.codegen.elements import cast, get_register_type
from spotweld.codegen.llvm import Function, Register
from spotweld.codegen.pointwise import emit_map
from spotweld.graph.dtypes import DType, float32, float64
from spotweld.graph.folds import get_identity
from spotweld.graph.nodes import Iota
from spotweld.index.algebra import get_stride
from spotweld.index.expr import get_lower_bound
from spotweld.kernel.blocks import MAX_SUM_LENGTH
from spotweld.kernel.terms import Term

# The values that a reduction carries, such as the running maximum and its index.
State = list[Register]


class Accumulator:
    """Emits the steps of one reduction or scan. The caller carries the state across iterations."""

    def __init__(self, fold: Term, max_chain_length: float):
        """`max_chain_length` is the maximum number of updates to any one lane."""
        self.term, self._name, self._row = fold, fold.fold.name, fold.fold.row
        self._input = fold.operands[0].dtype
        is_long_sum = (
            self._row.is_sum and self._input is float32 and max_chain_length > MAX_SUM_LENGTH
        )
        self.is_widened = is_long_sum and not fold.fold.is_running
        self._dtype = float64 if self.is_widened else self._input

    def start(self, code: Function, lanes: int) -> State:
        dtypes = [self._dtype, *(operand.dtype for operand in self.term.operands[1:])]
        return [
            code.make_constant(get_identity(name, dtype), get_register_type(dtype), lanes)
            for name, dtype in zip(self._row.carried, dtypes, strict=True)
        ]

    def update(
        self, state: State, operands: Sequence[Register], mask: Register | None = None
    ) -> State:
        """Returns `state` updated with `operands`, which are first reduced to its lane count."""
        incoming = list(operands)
        while incoming[0].lanes > state[0].lanes:
            low_half, high_half = split_state(incoming)
            incoming = [emit_map(self._name, [*low_half, *high_half], self._input)]
        incoming[0] = (
            cast(incoming[0], self._input, self._dtype) if self.is_widened else incoming[0]
        )
        merged = self.merge(state, incoming, is_later=self._are_positions_increasing())
        if mask is None:
            return merged
        return [mask.select(after, before) for after, before in zip(merged, state, strict=True)]

    def scan_lanes(self, state: State, value: Register) -> tuple[Register, State]:
        """Returns the inclusive scan of `value`'s lanes, and its last lane as the next state."""
        lanes, (identity,) = value.lanes, self.start(value.code, value.lanes)
        for power in range(lanes.bit_length() - 1):
            earlier = identity.shuffle(range(lanes - (1 << power), 2 * lanes - (1 << power)), value)
            (value,) = self.merge([earlier], [value])
        (value,) = self.merge(state, [value])
        return value, [value.shuffle([lanes - 1] * lanes)]

    def merge(self, state: State, other: State, is_later: bool = False) -> State:
        """Combines `state` and `other`. `is_later` guarantees that `other` has later elements."""
        if self._row.is_pointwise:
            return [emit_map(self._name, [other[0], state[0]], self._dtype)]
        return _MERGES[self._name](state, other, self._dtype, is_later)

    def narrow_state(self, state: State, lanes: int) -> State:
        """Merges the halves of `state` until it has at most `lanes` lanes."""
        while state[0].lanes > lanes:
            state = self.merge(*split_state(state))
        return state

    def extract_result(self, state: State) -> Register:
        return cast(state[0], self._dtype, self._input) if self.is_widened else state[-1]

    def _are_positions_increasing(self) -> bool:
        """Returns whether the index operand strictly increases, so ties need no comparison."""
        position, over = self.term.operands[-1].op, self.term.fold.over
        if not isinstance(position, Iota) or len(over) > 1:
            return False
        step = get_stride(position.expression, *over)
        return step is not None and get_lower_bound(step) > 0


def split_state(state: State) -> tuple[State, State]:
    lanes = state[0].lanes
    low_half = [value.shuffle(range(lanes // 2)) for value in state]
    return low_half, [value.shuffle(range(lanes // 2, lanes)) for value in state]


def _merge_positions(
    is_maximum: bool, state: State, other: State, dtype: DType, is_later: bool
) -> State:
    """Merges two (value, index) states. A NaN takes precedence, and ties go to the lower index."""

    def is_preferred(new: Register, old: Register) -> Register:
        lesser, greater = (old, new) if is_maximum else (new, old)
        if dtype.is_float:
            return lesser.compare("ult", greater) & old.eq(old)
        return emit_map("lt", (lesser, greater), dtype)

    takes_other = is_preferred(other[0], state[0])
    if not is_later:
        takes_other |= ~is_preferred(state[0], other[0]) & (other[1] < state[1])
    return [takes_other.select(new, old) for new, old in zip(other, state, strict=True)]


# The merge function of each reduction that carries several values.
_MERGES: dict[str, Callable[[State, State, DType, bool], State]] = {
    "argmax": partial(_merge_positions, True),
    "argmin": partial(_merge_positions, False),
}
