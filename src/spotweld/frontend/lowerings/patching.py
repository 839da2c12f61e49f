"""Lets PyTorch overwrite generated results at run time, for rare data that a kernel flags."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from spotweld.frontend.lowerings.registry import Layout
from spotweld.frontend.lowerings.values import Value
from spotweld.graph.analysis import get_strides
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Call, InMemory, Materialize, Node, Operand
from spotweld.index.shapes import get_contiguous_strides


def pin_result(value: Value, layout: Layout) -> Value:
    """Materializes `value`, which has as many elements as `layout`, in an unshared buffer."""
    source = value.cast(layout.dtype).reshape(layout.shape).node
    op = Materialize(layout.strides, is_pinned=True)
    return value.wrap(value.builder.add(op, [source], layout.shape, layout.dtype, "cpu"))


def patch_if(
    flags: Value,
    patch: Callable[..., None],
    results: Sequence[Value],
    operands: Sequence[Value],
    settings: tuple[Any, ...] = (),
    may_raise: bool = False,
) -> list[Value]:
    """Returns `results`, which come from `pin_result`, after `patch` has written to them in place.

    `patch(flags, results, operands, *settings)` runs only if any of `flags` is true.
    """
    builder = flags.builder
    nodes = [builder.materialize(flags.node, get_contiguous_strides(flags.shape))]
    nodes += map(_materialize, [*results, *operands])
    flag_operand, *others = map(Operand, range(len(nodes)))
    args = flag_operand, patch, others[: len(results)], others[len(results) :], settings
    call = builder.add(Call(run_patch, args, {}, has_effects=may_raise), nodes, (), opaque, "cpu")
    patched = []
    for index, result in enumerate(results):
        op = Call(operator.getitem, (Operand(0), index), {}, get_strides(result.node), is_new=True)
        patched.append(result.wrap(builder.add(op, [call], result.shape, result.dtype, "cpu")))
    return patched


def _materialize(value: Value) -> Node:
    if isinstance(value.node.op, InMemory):
        return value.node
    return value.builder.materialize(value.node, get_contiguous_strides(value.shape))


def run_patch(
    flags: Tensor,
    patch: Callable[..., None],
    results: list[Tensor],
    operands: list[Tensor],
    settings: tuple[Any, ...],
) -> list[Tensor]:
    # Searching the bytes directly avoids a dispatch on every call.
    if 1 in ctypes.string_at(flags.data_ptr(), flags.numel()):
        patch(flags, results, operands, *settings)
    return results
