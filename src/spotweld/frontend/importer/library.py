"""How ops with no lowering are called."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spotweld.frontend.capture.draws import VECTORIZED_RANDOM_OPS
from spotweld.graph.nodes import Call, CallKind, NativeOp, ScalarOp
from spotweld.runtime.prelude import get_real_view
from spotweld.torch_internals.dispatch import OpOverload, get_schema
from spotweld.torch_internals.tensors import has_python_dispatch, is_plain

aten = torch.ops.aten
Function = Callable[..., tuple[Any, ...]]

# These ops have a binding in `torch` with the same signature, which is faster to call.
_BOUND = """mm bmm addmm baddbmm mv addmv dot convolution as_strided
    _scaled_dot_product_flash_attention_for_cpu"""
_KINDS = {
    CallKind.PRODUCT: "mm bmm addmm baddbmm addbmm mv addmv dot _int_mm _scaled_mm",
    CallKind.CONVOLUTION: "convolution convolution_backward",
    CallKind.SORT: "sort topk kthvalue median nanmedian mode _unique2",
}


def identity(value: Any) -> Any:
    return value


def ensure_readable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the unguarded `tensor` as dense memory. A gradient may be sparse or a zero tensor."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and has_python_dispatch(tensor):
        raise TypeError(f"a {type(tensor).__name__} came where a plain tensor was traced")
    if is_plain(tensor):
        return tensor
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor.to_dense())


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    return get_real_view(ensure_readable(tensor.resolve_conj() if tensor.is_conj() else tensor))


def detach_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def as_complex(pairs: torch.Tensor) -> torch.Tensor:
    return pairs.view(pairs.dtype.to_complex()).squeeze(-1)


def to_bits(number: Any) -> int:
    """Returns `number`, a scalar or one-element tensor, as an integer: a float as its 64 bits."""
    number = number.item() if isinstance(number, torch.Tensor) else number
    return int(struct.unpack("q", struct.pack("d", number))[0] if type(number) is float else number)


def check_range(
    value: int, lower: int, upper: int, kind: type[Exception], message: str, index: int, size: int
) -> int:
    """Returns `value` if it is from `lower` to `upper`. `message` may name `index` and `size`."""
    if not lower <= value <= upper:
        raise kind(message.format(index=index, size=size))
    return value


def cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def while_loop(
    condition: Function, body: Function, carried: Sequence[Any], fixed: Sequence[Any]
) -> tuple[Any, ...]:
    if not condition(*carried, *fixed)[0]:
        # The graph assumes that the results are new tensors.
        return tuple(
            value.clone() if isinstance(value, torch.Tensor) else value for value in carried
        )
    while True:
        carried = body(*carried, *fixed)
        if not condition(*carried, *fixed)[0]:
            return carried


def invoke_subgraph(subgraph: Function, name: str, *operands: Any) -> Any:
    return subgraph(*operands)


# The higher-order ops whose subgraphs are compiled too. Any other receives the FX modules.
_DRIVERS: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.cond: cond,
    torch.ops.higher_order.while_loop: while_loop,
    torch.ops.higher_order.invoke_subgraph: invoke_subgraph,
}


_SCALAR_OP_NAMES = {
    operator: "add sub mul neg pow truediv floordiv mod eq ne lt le gt ge and_ or_",
    math: "floor ceil trunc pow",
    torch: "sym_max sym_min sym_int sym_float sym_not sym_ite sym_sqrt",
}
_NATIVE_OPS: dict[Any, NativeOp | ScalarOp] = {
    **{
        getattr(module, name): ScalarOp(name)
        for module, names in _SCALAR_OP_NAMES.items()
        for name in names.split()
    },
    to_bits: ScalarOp("bits_of"),
    ensure_readable: NativeOp.ALIAS,
    as_complex: NativeOp.AS_COMPLEX,
    as_pairs: NativeOp.AS_PAIRS,
    aten._assert_async.default: NativeOp.ASSERT,
    aten._assert_async.msg: NativeOp.ASSERT,
    aten._assert_scalar.default: NativeOp.ASSERT,
    check_range: NativeOp.CHECK_RANGE,
    cond: NativeOp.COND,
    operator.getitem: NativeOp.GET_ITEM,
    aten._local_scalar_dense.default: NativeOp.READ_SCALAR,
    invoke_subgraph: NativeOp.SUBGRAPH,
    while_loop: NativeOp.WHILE_LOOP,
}


def create_call(target: Any, *args: Any, **fields: Any) -> Call:
    """Returns a call of `target` on `args`, with any other `fields` of `Call`."""
    return Call(target, args, {}, native_op=_NATIVE_OPS.get(target))._replace(**fields)


def has_driver(target: Any) -> bool:
    return target in _DRIVERS


def get_target_name(target: Any) -> str:
    is_op = isinstance(target, OpOverload)
    return str(target) if is_op else getattr(target, "__name__", str(target))


@functools.cache
def get_entry_point(target: Any) -> Any:
    namespace, _, qualified_name = get_target_name(target).partition(".")
    name, _, overload = qualified_name.partition(".")
    if namespace == "aten" and overload == "default" and name in _BOUND.split():
        return getattr(torch, name)
    return _DRIVERS.get(target) or VECTORIZED_RANDOM_OPS.get(target, target)


@functools.cache
def get_call_kind(target: Any) -> CallKind:
    if has_driver(target):
        return CallKind.CONTROL_FLOW
    if not isinstance(target, OpOverload):
        return CallKind.FOREIGN
    name = get_target_name(target).split(".")[1]
    if "attention" in name:
        return CallKind.ATTENTION
    if torch.Tag.nondeterministic_seeded in target.tags:
        return CallKind.DRAW
    kinds = (kind for kind, names in _KINDS.items() if name in names.split())
    return next(kinds, CallKind.UNLOWERED)


@functools.cache
def is_mutating(target: Any) -> bool:
    return isinstance(target, OpOverload) and get_schema(target).is_mutable


def find_stores(graph: fx.Graph) -> list[fx.Node]:
    """Returns the nodes of the functional `graph` that write to its inputs."""
    return [node for node in graph.nodes if is_mutating(node.target)]


def is_literal(attribute: fx.Node) -> bool:
    """Whether `attribute` is a tensor literal in the program, which every call copies."""
    return all(user.target is aten.lift_fresh_copy.default for user in attribute.users)


@functools.cache
def may_alias(target: Any) -> bool:
    """Whether a result of `target` may alias an operand, or `target` may retain an operand."""
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "spotweld"):
        return True
    declared = any(result.alias_info for result in get_schema(target).returns)
    return declared or "unsafe_" in get_target_name(target)
