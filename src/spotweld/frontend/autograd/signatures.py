"""Identifies a derivative of a graph, and the sizes that it is traced for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class SizeSymbol(NamedTuple):
    """Refers to one of the symbolic sizes that a derivative is traced with."""

    symbol_index: int


class DerivedStride(NamedTuple):
    """A stride that equals the size of `dimension` times the stride of `dimension`."""

    dimension: int


class Layout(NamedTuple):
    """The tensor metadata that tracing needs. For a graph's inputs, None marks a symbolic value."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @property
    def varies(self) -> bool:
        return None in (*self.shape, *self.strides, self.offset)

    def make(self, sizes: Sequence[Any]) -> Tensor:
        def resolve_stride(dimension: int) -> Any:
            entry = self.strides[dimension]
            return (
                shape[entry.dimension] * resolve_stride(entry.dimension)
                if type(entry) is DerivedStride
                else resolve_size(entry, sizes)
            )

        shape, offset = (
            [resolve_size(size, sizes) for size in self.shape],
            resolve_size(self.offset, sizes),
        )
        strides = list(map(resolve_stride, range(len(shape))))
        max_offsets = (
            0 if size == 0 else (size - 1) * step for size, step in zip(shape, strides, strict=True)
        )
        memory = torch.empty(offset + 1 + sum(max_offsets), dtype=self.dtype, device=self.device)
        return memory.as_strided(shape, strides, offset).detach()


def resolve_size(value: Any, sizes: Sequence[Any]) -> Any:
    return sizes[value.symbol_index] if type(value) is SizeSymbol else value


def get_geometry(tensor: Tensor) -> tuple[Any, Any, Any]:
    """Return the shape, strides and offset of `tensor`: the first three fields of a Layout."""
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class Signature(NamedTuple):
    inputs: tuple[Any, ...]  # A Layout, or a scalar, for each input of the graph.
    seeded: tuple[tuple[int, ...], ...]  # For each order, the results that have a gradient.
    gradients: tuple[Layout, ...] = ()  # The layouts of those gradients.
    needs_grad: tuple[bool, ...] = ()  # Which results of the last order autograd will use.
    # Whether the last order runs under `create_graph`, if that changes the graph's formulas.
    create_graph: bool = False


def generalize_signature(
    signature: Signature, declared: Mapping[int, Layout]
) -> tuple[Signature, list[int]]:
    """Return `signature` with a SizeSymbol for each dynamic size, and the values of the symbols.

    Equal sizes share a symbol. `declared` has the layouts of the graph's tensors, by input index.
    """
    symbol_indices: dict[int, int] = {}

    def generalize_value(value: Any, known: Any = None) -> Any:
        is_fixed = known is not None or type(value) is not int or value < 2
        return (
            value if is_fixed else SizeSymbol(symbol_indices.setdefault(value, len(symbol_indices)))
        )

    def generalize_layout(layout: Layout, template: Layout) -> Layout:
        pairs = list(zip(layout.shape, layout.strides, strict=True))
        ends = {n * step: DerivedStride(at) for at, (n, step) in enumerate(pairs) if n > 1 and step}
        strides = [
            ends.get(step) or generalize_value(step, known)
            for step, known in zip(layout.strides, template.strides, strict=True)
        ]
        shape = tuple(map(generalize_value, layout.shape, template.shape))
        return Layout(
            shape, tuple(strides), generalize_value(layout.offset, template.offset), *layout[3:]
        )

    def generalize_input(index: int, value: Any) -> Any:
        if index not in declared:
            return generalize_value(value)
        return generalize_layout(value, declared[index]) if declared[index].varies else value

    def generalize_gradient(layout: Layout) -> Layout:
        # Tracing finds out which of its sizes are fixed, or follow from those of the inputs.
        unknown = (None,) * len(layout.shape)
        return generalize_layout(layout, layout._replace(shape=unknown, strides=unknown))

    inputs = tuple(generalize_input(*pair) for pair in enumerate(signature.inputs))
    gradients = signature.gradients
    if symbol_indices:
        gradients = tuple(map(generalize_gradient, gradients))
    return signature._replace(inputs=inputs, gradients=gradients), list(symbol_indices)
