"""The calls that have a native implementation: control flow, checks and scalar arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from spotweld.codegen.cpu.runtime.tables import write_word
from spotweld.codegen.llvm import Register
from spotweld.graph.nodes import Call, Failure, NativeOp, ScalarOp
from spotweld.program.saved.arrays import Array, Heap, Slot, Value
from spotweld.program.saved.scalars import OPERATIONS

# Emits a nested graph. It borrows its arguments, and its caller owns its results.
Subgraph = Callable[[Sequence[Value]], list[Value]]


_MAY_OVERFLOW = ("add", "sub", "mul", "pow", "neg")


def _to_scalar(value: Value) -> Register:
    assert isinstance(value, Array | Register)
    return value.load_scalar() if isinstance(value, Array) else value


def _emit_cond(
    heap: Heap, test: Value, if_true: Subgraph, if_false: Subgraph, operands: Any
) -> Value:
    holds, results = _to_scalar(test).ne(0), Slot(heap.code)
    for condition, branch in ((holds, if_true), (~holds, if_false)):
        with heap.code.emit_if(condition):
            results.assign(branch(operands))
    return results.read()


def _emit_while_loop(heap: Heap, test: Subgraph, body: Subgraph, initial: Any, fixed: Any) -> Value:
    carried = Slot(heap.code)
    carried.assign(heap.retain(initial))

    with heap.code.do_while() as loop:
        values: Any = carried.read()
        (predicate,) = test([*values, *fixed])
        loop.condition = _to_scalar(predicate).ne(0)
        heap.release(predicate)
        with heap.code.emit_if(loop.condition):
            carried.assign(body([*values, *fixed]))
            heap.release(values)
    return carried.read()


def _assert(heap: Heap, test: Value, message: str = "an assertion failed") -> None:
    heap.require(_to_scalar(test).ne(0), Failure(RuntimeError, escape_braces(message)))


def _check_range(
    heap: Heap,
    value: Register,
    lower: Register,
    upper: Register,
    kind: type[Exception],
    message: str,
    *message_values: Register,
) -> Value:
    _require(heap, (value >= lower) & (value <= upper), Failure(kind, message), *message_values)
    return value


def _require(heap: Heap, condition: Register, failure: Failure, *values: Register) -> None:
    """Ends the call unless `condition` holds. `values` are the index and size of the message."""
    with heap.code.emit_if(~condition, rare=True):
        for word_index, value in enumerate(values, 1):
            write_word(heap.status, word_index, value)
    heap.require(condition, failure)


def escape_braces(text: str) -> str:
    """Escapes the braces of `text`, which would be format fields in a failure's message."""
    return text.replace("{", "{{").replace("}", "}}")


def _as_pairs(heap: Heap, array: Array) -> Value:
    strides = [*(2 * stride for stride in array.strides), heap.code.make_constant(1)]
    return heap.retain(
        array._replace(shape=[*array.shape, heap.code.make_constant(2)], strides=strides)
    )


def _as_complex(heap: Heap, array: Array) -> Value:
    strides = [stride >> 1 for stride in array.strides[:-1]]
    return heap.retain(array._replace(shape=array.shape[:-1], strides=strides))


def _emit_arithmetic(name: str, heap: Heap, *operands: Value) -> Value:
    """Raises where Python would, and where Python's integer result would not fit in int64."""
    scalars = [*map(_to_scalar, operands)]
    if name in ("truediv", "floordiv", "mod"):
        heap.require(scalars[1].ne(0), Failure(ZeroDivisionError, "division by zero"))
    result = OPERATIONS[name](*scalars)
    if name in _MAY_OVERFLOW and not result.is_float:
        estimate = OPERATIONS[name](*map(Register.as_double, scalars)).as_double()
        is_close = (estimate - result.as_double()).call_intrinsic("fabs") < 2.0**62
        heap.require(
            is_close, Failure(OverflowError, f"the result of {name} does not fit in int64")
        )
    return result


_EMITTERS: dict[NativeOp, Callable[..., Value]] = {
    NativeOp.ALIAS: Heap.retain,
    NativeOp.AS_COMPLEX: _as_complex,
    NativeOp.AS_PAIRS: _as_pairs,
    NativeOp.ASSERT: _assert,
    NativeOp.CHECK_RANGE: _check_range,
    NativeOp.COND: _emit_cond,
    NativeOp.GET_ITEM: lambda heap, values, index: heap.retain(values[index.constant_value]),
    NativeOp.READ_SCALAR: lambda heap, array: array.load_scalar(),
    NativeOp.SUBGRAPH: lambda heap, subgraph, name, *operands: subgraph(operands),
    NativeOp.WHILE_LOOP: _emit_while_loop,
}


def find_emitter(call: Call) -> Callable[..., Value] | None:
    """The emitter takes a Heap and the arguments of `call`. Its caller owns the result."""
    if call.native_op is None or call.kwargs or call.refusal:
        return None
    if isinstance(call.native_op, ScalarOp):
        return functools.partial(_emit_arithmetic, call.native_op.name)
    return _EMITTERS[call.native_op]
