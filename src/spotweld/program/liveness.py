"""Computes which tensors share memory, which must be Python objects, and their live ranges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from spotweld.codegen.target import CompiledKernel
from spotweld.graph.analysis import get_output_nodes, get_strides, is_dense
from spotweld.graph.nodes import Bind, Call, Graph, Materialize, Node, Update, View
from spotweld.index.algebra import maximum
from spotweld.index.expr import Index
from spotweld.index.shapes import compute_span
from spotweld.kernel.terms import Buffer
from spotweld.program.steps import Location, Tensor


class Liveness:
    """An *owner* is the first tensor on a block of memory. Times are indices into `actions`."""

    def __init__(
        self,
        graph: Graph,
        actions: Sequence[Node | CompiledKernel],
        reuse: Mapping[Buffer, Buffer],
    ):
        """`reuse` maps a buffer to the one that it overwrites, in program order."""
        self._locations: dict[Tensor, Location] = {}
        for new, old in reuse.items():
            self._locations[new.tensor or new] = self.get_location(old.tensor or old)
        # When each owner's memory is first and last used. Inputs are there from time -1.
        self.first: dict[Tensor, int] = dict.fromkeys(graph.inputs, -1)
        self.last: dict[Tensor, int] = {}
        # The tensors that have to exist as Python objects, and the owners that kernels touch.
        self.visible: set[Tensor] = set()
        self.addressed: set[Tensor] = set()
        for time, action in enumerate(actions):
            if isinstance(action, CompiledKernel):
                tensors = (buffer.tensor or buffer for buffer in action.buffers)
                self.addressed.update(self._record_uses(tensors, time))
            elif isinstance(action.op, Call | Bind):
                results = (action,) if isinstance(action.op, Call) else ()
                self._mark_visible((*action.operands, *results), time)
        self._mark_visible(get_output_nodes(graph), len(actions))

    def get_location(self, tensor: Tensor) -> Location:
        """Returns the location of `tensor` in the memory of its owner."""
        if tensor not in self._locations:
            location = Location(tensor, 0)
            if isinstance(tensor, Node) and isinstance(tensor.op, View | Update):
                owner, offset = self.get_location(get_update_base(tensor.operands[0]))
                elements = tensor.op.offset if isinstance(tensor.op, View) else 0
                location = Location(owner, offset + elements * tensor.dtype.bytes)
            self._locations[tensor] = location
        return self._locations[tensor]

    def is_private(self, owner: Tensor) -> bool:
        """Returns whether only kernels access the memory of `owner`."""
        is_allocated_here = isinstance(owner, Buffer) or isinstance(owner.op, Materialize)
        return is_allocated_here and owner not in self.visible

    def _record_uses(self, tensors: Iterable[Tensor], time: int) -> list[Tensor]:
        owners = [self.get_location(tensor).base for tensor in tensors]
        for owner in owners:
            self.first.setdefault(owner, time)
            self.last[owner] = time
        return owners

    def _mark_visible(self, nodes: Sequence[Node], time: int) -> None:
        self.visible.update(self._record_uses(nodes, time), map(get_update_base, nodes))


def get_update_base(node: Node) -> Node:
    """Returns the node whose tensor `node` updates in place, or `node` if it is no Update."""
    while isinstance(node.op, Update):
        node = node.operands[0]
    return node


def get_byte_size(tensor: Tensor) -> Index:
    """Returns the byte count from the first element of `tensor` to just past its last."""
    if isinstance(tensor, Buffer):
        return tensor.count * tensor.dtype.bytes
    elements = compute_span(tensor.shape, get_strides(tensor))
    # A span can be negative where a dynamic size is zero.
    return (elements if is_dense(tensor) else maximum(elements, 0)) * tensor.dtype.bytes
