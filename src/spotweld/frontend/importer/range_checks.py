"""Run-time checks on integers that no guard constrains, such as the result of `item()`.

Tracing narrows the range of such an integer, or replaces it by another size, at the first assertion
on it, and may then fold that assertion away. Each is therefore checked where it is computed.
"""

from __future__ import annotations

import itertools
import math

import torch

from spotweld.frontend.importer import library
from spotweld.frontend.importer.sizes import Sizes
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import int64, opaque
from spotweld.graph.nodes import Bind, Failure, Node, Reindex, Scatter
from spotweld.index.algebra import is_in_range
from spotweld.index.expr import Axis, Index, get_upper_bound, hint
from spotweld.index.shapes import wrap_index


class RangeChecks:
    def __init__(self, builder: Builder, sizes: Sizes):
        self._builder, self._sizes = builder, sizes
        self._checked_indices: dict[tuple[Index, Index], Index] = {}

    def check_index(self, index: Index, size: Index, dimension: int) -> Index:
        """Returns `index` counted from the front, after a check unless it is provably in range."""
        position = wrap_index(index, size)
        if is_in_range(position, size):
            return position
        if (index, size) in self._checked_indices:
            return self._checked_indices[index, size]
        message = f"index {{index}} is out of bounds for dimension {dimension} with size {{size}}"
        check = self._add_check(position, 0, size - 1, Failure(IndexError, message), index, size)
        upper = max(get_upper_bound(size) - 1, 0)
        example = int(min(max(hint(position), 0), upper))
        checked = self._sizes.create_symbol(0, upper, example, is_unguarded=True)
        self._builder.bind(Bind(checked), check)
        self._checked_indices[index, size] = checked
        return checked

    def check_extents(self, first_node: int) -> None:
        """Checks the accesses from node `first_node` on that run along a dimension of another size.

        Some fake kernels do not compare the sizes of their operands, and so leave no guard.
        """
        nodes = self._builder.nodes
        accesses, end = nodes[first_node:], len(nodes)
        for extent, size in dict.fromkeys(itertools.chain(*map(_list_extents, accesses))):
            if self._sizes.may_exceed(extent, size):
                message = (
                    f"{self._builder.origin.op} needs {{index}} elements of a dimension of {{size}}"
                )
                check = self._add_check(
                    extent, 0, size, Failure(RuntimeError, message), extent, size
                )
                # Later kernels wait for a symbol's value.
                self._builder.bind(Bind(self._sizes.create_symbol(0, math.inf, 0)), check)
        nodes[first_node:] = nodes[end:] + accesses

    def bind_symbol(self, bind: Bind, source: Node) -> None:
        """Adds `bind` on `source`, behind a check of the symbol's range if it is unguarded."""
        if bind.symbol.is_unguarded:
            self._bind_in_range(bind, self.read_integer(source, bind.attribute, bind.dimension))
        else:
            self._builder.bind(bind, source)

    def bind_size(self, size: int | torch.SymInt, value: Index) -> None:
        """Gives the traced `size` its run-time `value`. If `size` is known, they must be equal."""
        if not self._sizes.can_convert(size):
            assert isinstance(size, torch.SymInt)
            self._bind_in_range(self._sizes.define(size, "", 0), value)
        elif (expected := self._sizes.convert(size)) != value:
            self._add_check(value, expected, expected, self._describe("{size}"), value, expected)

    def read_integer(self, source: Node, attribute: str = "", dimension: int = 0) -> Index:
        """Returns a symbol of any int64 value for `source`, or for one of its sizes or strides."""
        value = self._sizes.create_symbol(int64.lowest, int64.highest, 0, is_unguarded=True)
        self._builder.bind(Bind(value, attribute, dimension), source)
        return value

    def _bind_in_range(self, bind: Bind, value: Index) -> None:
        lower, upper = bind.symbol.low, bind.symbol.high
        bounds = [f">= {lower}"] * (lower > -math.inf) + [f"<= {upper}"] * (upper < math.inf)
        limits = int(max(lower, int64.lowest)), int(min(upper, int64.highest))
        failure = self._describe(" and ".join(bounds) or "an int64")
        self._builder.bind(Bind(bind.symbol), self._add_check(value, *limits, failure, value, 0))

    def _describe(self, requirement: str) -> Failure:
        subject = self._builder.origin.op or "an operand"
        message = f"a size or integer from {subject} is {{index}}, but must be {requirement}"
        return Failure(RuntimeError, message)

    def _add_check(
        self, value: Index, lower: Index, upper: Index, failure: Failure, index: Index, size: Index
    ) -> Node:
        arguments = value, lower, upper, *failure, index, size
        call = library.create_call(library.check_range, *arguments, has_effects=True)
        return self._builder.add(call, (), (), opaque, "cpu")


def _list_extents(node: Node) -> list[tuple[Index, Index]]:
    """Returns the extent of each axis that `node` indexes with, and the size that it indexes."""
    if isinstance(node.op, Scatter):
        index = node.op.target_index
    elif isinstance(node.op, Reindex) and not node.op.guarded:
        index = node.op.source_index
    else:
        return []
    pairs = zip(index, node.operands[0].shape, strict=True)
    return [
        (part.extent, size)
        for part, size in pairs
        if isinstance(part, Axis) and not is_in_range(part, size)
    ]
