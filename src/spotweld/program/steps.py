"""A program as data: a linear sequence of steps, which the writers turn into code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from spotweld.codegen.target import CompiledKernel
from spotweld.graph.nodes import Call, Node
from spotweld.index.expr import Index, Indices
from spotweld.kernel.terms import Buffer

# An in-memory node of the graph, or a buffer that only kernels access.
Tensor: TypeAlias = Node | Buffer


class Location(NamedTuple):
    """An address, `offset` bytes past the first element of a tensor."""

    base: Tensor
    offset: Index


class Receive(NamedTuple):
    """Takes the program's arguments."""

    tensors: Sequence[Tensor]


class Allocate(NamedTuple):
    tensor: Tensor
    shape: Indices
    strides: Indices
    device: str

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.tensor,)


class Alias(NamedTuple):
    """Makes another tensor on the memory of `base`, `offset` elements past its start."""

    tensor: Tensor
    base: Tensor
    # None if the base has been made in this layout, so that the two can be one object.
    layout: tuple[Indices, Indices] | None
    offset: Index = 0
    is_tracked: bool = False  # Whether autograd must track it as a view.

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.tensor, self.base


class Evaluate(NamedTuple):
    """Executes a Call, or reads the value of a Bind."""

    node: Node
    operands: Sequence[Tensor]
    # Whether the result must be given the traced layout, which kernels and views assume.
    conforms: bool = False

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [*self.operands, self.node] if isinstance(self.node.op, Call) else self.operands


class CheckOverlap(NamedTuple):
    """Raises if one of the leading, written `tensors` shares memory with any other."""

    tensors: Sequence[Tensor]
    sizes: Indices  # In bytes.
    written_count: int


class Launch(NamedTuple):
    """Runs kernels in order. On the CPU they are one native call, and a GPU takes one at a time."""

    kernels: Sequence[CompiledKernel]
    locations: dict[Buffer, Location]
    # Memory that is borrowed for this launch only. It is the base of some locations.
    arena: Buffer | None = None

    @property
    def is_native(self) -> bool:
        return bool(self.kernels[0].phases)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [
            location.base for location in self.locations.values() if location.base is not self.arena
        ]


class Free(NamedTuple):
    tensors: Sequence[Tensor]


class Return(NamedTuple):
    """Each result is a tensor, a size or a Python constant."""

    results: Sequence[Any]

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [result for result in self.results if isinstance(result, Node)]


Step: TypeAlias = Receive | Allocate | Alias | Evaluate | CheckOverlap | Launch | Free | Return
