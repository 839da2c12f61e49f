"""Works out which of the user's ops a kernel computes, and how much memory it moves."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from spotweld.fusion.plan import Plan
from spotweld.graph.nodes import Constant, InMemory, Iota, Map, Node, Origin, Reindex
from spotweld.index.expr import hint
from spotweld.index.shapes import estimate_volume
from spotweld.kernel.regions import Kernel, get_trip_count
from spotweld.kernel.terms import Buffer, Load, walk


class Contents:
    """The nodes that a kernel evaluates, inlined ones included, and those it takes from memory."""

    def __init__(self, kernel: Kernel, plan: Plan, position: dict[Node, int]):
        self.results = dict.fromkeys(task.node for task in kernel.tasks)
        self.results |= {
            plan.tasks.destinations[n]: None for n in self.results if n in plan.tasks.destinations
        }
        inside, self.sources = set(self.results), set[Node]()
        pending = [value for task in kernel.tasks for value in task.values]
        pending += [
            operand
            for node in self.results
            if isinstance(node.op, Map | Reindex)
            for operand in node.operands
        ]
        for node in pending:
            if node in inside:
                continue
            if node in plan.tasks.by_node or isinstance(node.op, InMemory):
                self.sources.add(node)
            else:
                inside.add(node)
                pending += node.operands
        self._inside = inside
        shown = [node for node in inside if node in self.results or not _is_free(node)]
        self.nodes = sorted(shown, key=position.__getitem__)

    def get_op_uses(self) -> dict[Origin, list[Origin]]:
        """Maps each op, in program order, to the ops of this kernel whose results it uses."""
        uses: dict[Origin, dict[Origin, None]] = {node.origin: {} for node in self.nodes}
        for node, source, _ in self._iterate_reads():
            if source in self._inside:
                uses[node.origin][source.origin] = None
        return {origin: list(used) for origin, used in uses.items() if origin.op}

    def estimate_bytes_saved(self, written: set[Node]) -> int:
        """Returns the extra memory traffic if each op were a separate kernel."""
        readers: dict[Node, dict[Origin, int]] = collections.defaultdict(dict)
        for node, source, elements in self._iterate_reads():
            readers[source][node.origin] = elements * source.dtype.bytes
        saved = 0
        for source, sizes in readers.items():
            saved += sum(sizes.values())
            if source not in self._inside:
                saved -= max(sizes.values())
            elif source not in written:
                saved += estimate_volume(source.shape) * source.dtype.bytes
        return saved

    def _iterate_reads(self) -> Iterable[tuple[Node, Node, int]]:
        """Yields (consumer, source, element count) for each use of another op's result."""
        for node in self.nodes:
            pending = [(operand, estimate_volume(operand.shape)) for operand in node.operands]
            for source, elements in pending:
                is_inlined = source in self._inside and source not in self.results
                if is_inlined and _is_free(source):
                    pending += [
                        (operand, min(elements, estimate_volume(operand.shape)))
                        for operand in source.operands
                    ]
                elif source in self.sources or (
                    source in self._inside and source.origin != node.origin
                ):
                    yield node, source, elements


def _is_free(node: Node) -> bool:
    """Returns whether eager makes no pass over memory for `node`. No single op owns such a node."""
    op = node.op
    if isinstance(op, Map):
        return op.name == "cast" and node.dtype is node.operands[0].dtype.computed_as
    return isinstance(op, Constant | Iota) or (isinstance(op, Reindex) and len(node.operands) == 1)


def estimate_bytes_moved(kernel: Kernel) -> int:
    """Returns the bytes that `kernel` reads and writes. Repeated reads count as cache hits."""
    touched: collections.Counter[tuple[Buffer, bool]] = collections.Counter()
    for region in kernel.regions:
        needs = [term for sweep in region.sweeps for term in sweep.needs]
        accesses = [(term, False) for term in walk(needs)]
        for term, is_write in accesses + [(write.target, True) for write in region.writes]:
            if isinstance(term.op, Load) and not term.op.buffer.is_scratch:
                touched[term.op.buffer, is_write] += hint(get_trip_count(tuple(term.axes)))
    return sum(
        buffer.dtype.bytes * min(count, hint(buffer.elements))
        for (buffer, _), count in touched.items()
    )
