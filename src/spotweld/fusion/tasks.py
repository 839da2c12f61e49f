"""Cuts a graph into tasks: loop nests that each compute one node, with cheap producers inlined.

The graph is traversed in reverse, so the demands of each node (the tasks that read it, and their
indices) are known when it is visited. It is either inlined into all of them or given its own task.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from spotweld.graph.analysis import find_input_updates, find_overwritten_nodes
from spotweld.graph.builder import replace_dimension
from spotweld.graph.nodes import (
    Call,
    Concat,
    Constant,
    Graph,
    InMemory,
    Iota,
    Map,
    Materialize,
    Node,
    Product,
    Reduce,
    Reindex,
    Scan,
    Sort,
    Store,
    Update,
)
from spotweld.graph.pointwise import POINTWISE
from spotweld.index.algebra import memoize
from spotweld.index.expr import Indices
from spotweld.index.shapes import (
    bind_axes,
    drop_dimensions,
    estimate_volume,
    get_axes,
    get_extents,
    get_free_axes,
    get_lookups,
    get_nesting_depth,
    is_in_bounds,
    renumber_lookups,
    substitute_all,
)

# The maximum instruction count of one loop body. LLVM's compile time is superlinear in it.
MAX_BODY_COST = 1200
# A value of at most this many instructions an element is recomputed wherever it is needed.
_MAX_RECOMPUTE_COST = 6
# Repeated work, in instructions times elements, that costs less than another pass would.
_NEGLIGIBLE_WORK = 40_000
# The cost of a cone saturates at this value, which is already too high for recomputation.
_MAX_CONE_COST = 200
# A view is stored rather than read through an index with more nested divisions than this.
_MAX_INDEX_DEPTH = 6
# The maximum cost per element of a matmul's prologue, which is enough to dequantise an operand.
_MAX_PROLOGUE_COST = 32
# A gather is stored once it would be repeated inside more than this many other gathers. Otherwise
# each step of a chain such as i = i[i] would go through all the steps before it.
_MAX_NESTED_GATHERS = 2


@dataclass(slots=True, eq=False)
class Task:
    """Evaluates `values` over `shape` to compute `node`, or one operand's range of a concat."""

    node: Node
    values: tuple[Node, ...]
    shape: Indices
    device: str
    calls_before: int
    start: Indices = ()  # The start index of that range.
    cost: int = 1
    may_fail: bool = False
    # Other maps of the same shape that this task computes on the way to its node, latest first.
    byproducts: list[Node] = field(default_factory=list)
    # What it takes from memory or from other tasks, indexed in terms of get_axes(shape).
    reads: list[tuple[Node, Indices]] = field(default_factory=list)
    # Set by grouping: the task's iteration in terms of its group's axes.
    index: Indices = ()
    position: int = 0  # In program order.

    def get_result_index(self, index: Indices) -> Indices:
        """Returns the result element that iteration `index` contributes to, or a sort's row."""
        if isinstance(self.node.op, Reduce | Product):
            return drop_dimensions(index, self.node.op.dimensions)
        return index[:-1] if isinstance(self.node.op, Sort) else index


@dataclass
class Tasks:
    by_node: dict[Node, list[Task]]
    # Maps a computed node to the Materialize that it is written into, which then needs no task.
    destinations: dict[Node, Node]


class _Cone(NamedTuple):
    """A node with all its upstream maps and views, back to memory and reductions."""

    cost: int  # Instructions for each element.
    full_loads: int  # How many arrays it reads that are at least as large as the node.
    calls_before: int  # How many calls precede the node in the program.
    # Whether it reads the result of a reduction or a matmul, whose kernel could compute it too.
    follows_fold: bool
    follows_product: bool


# A task, the index it needs, and whether that may be out of bounds.
_Demand = tuple[Task, Indices, bool]
# The values that a task evaluates, and its start.
_Part = tuple[tuple[Node, ...], Indices]


def cut_into_tasks(graph: Graph) -> Tasks:
    return _Cutter(graph).cut()


@memoize
def get_source_access(
    op: Reindex, shape: Indices, source_shape: Indices, index: Indices, guarded: bool
) -> tuple[Indices, bool]:
    """Returns the source index that `op` reads at `index`, and whether it may be out of bounds."""
    source_index = substitute_all(op.source_index, bind_axes(shape, index))
    return source_index, (guarded or op.guarded) and not is_in_bounds(source_index, source_shape)


class _Cutter:
    def __init__(self, graph: Graph):
        self._graph = graph
        self._cones = _measure_cones(graph)
        self._overwritten = find_overwritten_nodes(graph)
        self._input_updates = find_input_updates(graph)
        # For each node, the number of updates of inputs up to and including it.
        counts = itertools.accumulate(int(node in self._input_updates) for node in graph.nodes)
        self._update_counts = dict(zip(graph.nodes, counts, strict=True))
        self._stored = {node.operands[1] for node in graph.nodes if isinstance(node.op, Store)}
        self._demands: dict[Node, dict[_Demand, None]] = {node: {} for node in graph.nodes}
        self._lookup_ids: dict[tuple[Node, Indices], int] = {}
        self._tasks = Tasks({}, {})
        self._newest: Task | None = None
        self._uses = Counter(operand for node in graph.nodes for operand in node.operands)
        self._absorbed: set[Node] = set()  # Concats whose pieces are tasks of an outer one.

    def cut(self) -> Tasks:
        for node in reversed(self._graph.nodes):
            demands = list(self._demands.pop(node))
            if isinstance(node.op, Constant | Iota) or node in self._absorbed:
                continue
            if isinstance(node.op, Map | Reindex) and self._should_inline(node, demands):
                for demand in demands:
                    self._expand(node, *demand)
                continue
            if self._is_byproduct(node, demands):
                continue
            for task, index, _ in demands:
                task.reads.append((node, index))
                task.cost += 1
            self._add_tasks(node, node.device or (demands[0][0].device if demands else ""))
            self._assign_destination(node, demands)
        return self._tasks

    def _is_byproduct(self, node: Node, demands: list[_Demand]) -> bool:
        """Makes `node` a second result of the newest task, where a long chain is cut for size.

        Otherwise every value before the cut would be read by two tasks, and become a task too.
        """
        newest = self._newest
        is_cut = any(task.cost > MAX_BODY_COST for task, _, _ in demands)
        if not (is_cut and newest and isinstance(node.op, Map) and isinstance(newest.node.op, Map)):
            return False
        if node.op.failure and self._must_precede(node, newest):
            return False
        newest_demands = [demand for demand in demands if demand[0] is newest]
        fits = newest.shape == node.shape and newest.cost <= MAX_BODY_COST
        if not fits or newest_demands != [(newest, get_axes(node.shape), False)]:
            return False
        if newest.calls_before != self._cones[node].calls_before:
            return False
        for task, index, _ in demands:
            task.reads += [] if task is newest else [(node, index)]
        newest.byproducts.append(node)
        self._tasks.by_node[node] = [newest]
        self._expand(node, *newest_demands[0])
        return True

    def _add_tasks(self, node: Node, device: str) -> None:
        op = node.op
        calls_before = self._cones[node].calls_before - isinstance(op, Product)
        if isinstance(op, Map | Reindex):
            task = self._newest = Task(node, (node,), node.shape, device, calls_before)
            self._tasks.by_node[node] = [task]
            self._expand(node, task, get_axes(node.shape), False)
            return
        if isinstance(op, Concat):
            parts = self._collect_concat_parts(node, (0,) * len(node.shape))
        elif isinstance(op, Reduce | Product | Scan | Sort | Materialize | Store | Update):
            parts = [(node.operands[isinstance(op, Store | Update) :], ())]
        else:
            return
        for values, start in parts:
            task = self._newest = Task(node, values, values[0].shape, device, calls_before, start)
            self._tasks.by_node.setdefault(node, []).append(task)
            for value in values:
                self._demands[value][task, get_axes(task.shape), False] = None

    def _collect_concat_parts(self, concat: Node, start: Indices, depth: int = 1) -> list[_Part]:
        """Returns the operands of `concat` with their starts, flattening single-use concats."""
        assert isinstance(concat.op, Concat)
        pieces, dimension = list[_Part](), concat.op.dimension
        for piece in concat.operands:
            if isinstance(piece.op, Concat) and self._uses[piece] == 1 and depth < len(start):
                self._absorbed.add(piece)
                pieces += self._collect_concat_parts(piece, start, depth + 1)
            else:
                pieces.append(((piece,), start))
            start = replace_dimension(start, dimension, start[dimension] + piece.shape[dimension])
        return pieces

    def _assign_destination(self, node: Node, demands: list[_Demand]) -> None:
        """Writes `node` directly into a tensor that would otherwise only copy it."""
        for task, _, _ in () if isinstance(node.op, InMemory) else reversed(demands):
            copy = task.node
            is_plain_copy = isinstance(copy.op, Materialize) and copy.operands[0] is node
            if is_plain_copy and copy not in self._overwritten:
                self._tasks.destinations[node] = copy
                del self._tasks.by_node[copy]
                return

    def _expand(self, node: Node, task: Task, index: Indices, guarded: bool) -> None:
        """Inlines `node` at `index` into `task`, which then demands its operands."""
        op, operands = node.op, node.operands
        if isinstance(op, Reindex):
            source, operands = operands[0], operands[1:]
            if operands:
                known_ids = self._lookup_ids
                lookup_ids = [
                    known_ids.setdefault((operand, index), len(known_ids)) for operand in operands
                ]
                op = op._replace(source_index=renumber_lookups(op.source_index, lookup_ids))
            access = get_source_access(op, node.shape, source.shape, index, guarded)
            self._demands[source][task, *access] = None
        elif isinstance(op, Map):
            task.cost += POINTWISE[op.name].cost
            task.may_fail |= op.failure is not None
        for operand in operands:
            self._demands[operand][task, index, guarded] = None

    def _must_precede(self, check: Node, task: Task) -> bool:
        """Whether inlining `check` into `task` would let an input change before the check fails.

        A scatter may check its own indices, since its mask stops the write at a bad one.
        """
        assert isinstance(check.op, Map)
        is_masked = check.op.name == "require_index" and check.origin == task.node.origin
        skipped = self._update_counts[task.node] - self._update_counts[check]
        return skipped > int(is_masked and task.node in self._input_updates)

    def _should_inline(self, node: Node, demands: list[_Demand]) -> bool:
        """Returns whether to inline the map or view `node` into the task of each of `demands`."""
        if node in self._stored:
            return False
        if isinstance(node.op, Reindex):
            nested = sum(bool(get_lookups(index)) for _, index, _ in demands if node.operands[1:])
            return nested <= _MAX_NESTED_GATHERS and all(
                get_nesting_depth(index) <= _MAX_INDEX_DEPTH for _, index, _ in demands
            )
        assert isinstance(node.op, Map)
        # A narrowing cast of a scan gets a task, so that the narrow values are the ones stored.
        source = node.operands[0]
        if isinstance(source.op, Scan) and node.dtype.bytes < source.dtype.bytes:
            return False
        cone, work, is_late = self._cones[node], 0, False
        for task, index, guarded in demands:
            # Out of bounds, a check would fail on an element that does not exist.
            if node.op.failure and (guarded or self._must_precede(node, task)):
                return False
            # A cut just above the loads would save little, and cost a pass over memory.
            if task.cost > MAX_BODY_COST and cone.cost > _MAX_RECOMPUTE_COST:
                return False
            # Under a guard it could not be the epilogue, and would be computed for each tap.
            if guarded and cone.follows_product and cone.cost > _MAX_RECOMPUTE_COST // 2:
                return False
            is_operand = isinstance(task.node.op, Product)
            # Each thread would recompute a matmul operand, so a costly one is precomputed.
            if is_operand and (cone.follows_fold or cone.cost > _MAX_PROLOGUE_COST):
                return False
            # A matmul evaluates each element of an operand, or of a piece of one, only once.
            operand_shape = node.shape if guarded else get_extents(get_free_axes(index))
            work += estimate_volume(operand_shape if is_operand else task.shape)
            is_scatter = isinstance(task.node.op, Update)
            is_late = is_late or is_scatter or task.calls_before != cone.calls_before
        repeated = work - estimate_volume(node.shape)
        # Computed after a fallback call, or after the copy that a scatter makes, the node would
        # keep its large sources live until then.
        if is_late and cone.full_loads > (1 if repeated > 0 else 2):
            return False
        # A little repetition is allowed, for the border that padding or a slice assignment adds.
        if repeated <= (estimate_volume(node.shape) // 4 if len(demands) == 1 else 0):
            return (
                len(demands) <= 4
                or cone.cost <= 4 * _MAX_RECOMPUTE_COST
                or len(demands) * cone.cost < _MAX_CONE_COST
            )
        is_negligible = repeated * cone.cost <= _NEGLIGIBLE_WORK
        return cone.cost <= _MAX_RECOMPUTE_COST or (
            is_negligible and len(demands) * cone.cost < 4 * _MAX_RECOMPUTE_COST
        )


def _measure_cones(graph: Graph) -> dict[Node, _Cone]:
    cones: dict[Node, _Cone] = {}
    call_count = 0
    for node in graph.nodes:
        op = node.op
        call_count += isinstance(op, Call | Product)
        cost = loads = int(not isinstance(op, Map | Reindex | Constant | Iota))
        follows = [isinstance(op, Reduce | Product), isinstance(op, Product)]
        if isinstance(op, Map | Reindex):
            sources = () if isinstance(op, Reindex) and op.guarded else node.operands
            follows = [
                any(cones[source].follows_fold for source in sources),
                any(cones[source].follows_product for source in sources),
            ]
            cost = POINTWISE[op.name].cost if isinstance(op, Map) else 0
            for operand in set(node.operands):
                cost += cones[operand].cost
                loads += cones[operand].full_loads
            if isinstance(op, Reindex) and estimate_volume(
                node.operands[0].shape
            ) < estimate_volume(node.shape):
                # A source that is not cheap will be stored and loaded rather than recomputed.
                cost, loads = cost if cost <= _MAX_RECOMPUTE_COST else 1, 0
        cones[node] = _Cone(
            min(cost, _MAX_CONE_COST), min(loads, _MAX_CONE_COST), call_count, *follows
        )
    return cones
