"""Turns the groups of a plan into kernels."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable

from spotweld.fusion.chains import get_matmul_axes
from spotweld.fusion.groups import Group
from spotweld.fusion.packing import Batch
from spotweld.fusion.plan import Plan
from spotweld.fusion.tasks import Task
from spotweld.graph.analysis import get_strides
from spotweld.graph.dtypes import bool_, int32, int64
from spotweld.graph.folds import FOLDS
from spotweld.graph.nodes import (
    Concat,
    InMemory,
    Input,
    Node,
    Product,
    Reduce,
    Scan,
    Sort,
    Store,
    Update,
)
from spotweld.index.algebra import get_stride
from spotweld.index.expr import (
    Axis,
    Index,
    Indices,
    Variable,
    get_lower_bound,
    get_upper_bound,
    hint,
    multiply_indices,
)
from spotweld.index.shapes import (
    bind_axes,
    compute_offset,
    estimate_stride,
    get_contiguous_strides,
    get_dense_strides,
    get_extents,
    get_free_axes,
    get_lookups,
    make_fresh_position,
    substitute_all,
)
from spotweld.kernel.blocks import Granularity, Phases
from spotweld.kernel.inlining import Inliner
from spotweld.kernel.loops import MemoryOrder, canonicalize_loops
from spotweld.kernel.regions import Kernel, Region, Sweep, Write
from spotweld.kernel.scratch import cache_row_values
from spotweld.kernel.sorting import Sorter
from spotweld.kernel.splitting import split
from spotweld.kernel.sweeps import build_loop_nest
from spotweld.kernel.terms import Buffer, Fold, Term, Terms, walk

# A concat whose first operand is one column has a planar layout, up to this many columns.
_MAX_PLANES = 16


def build_kernels(plan: Plan, granularity_of: Callable[[str], Granularity]) -> list[Node | Kernel]:
    """Returns `plan`'s steps with a kernel for each batch. `granularity_of` takes a device."""
    storage = _Storage(plan)
    steps = [
        _build_kernel(step, storage, granularity_of(step.device))
        if isinstance(step, Batch)
        else step
        for step in plan.steps
    ]
    return [step for step in steps if not isinstance(step, Kernel) or step.phases]


class _Storage:
    """The buffer and the strides of each node that is not inlined."""

    def __init__(self, plan: Plan):
        self.tasks, self.destinations = plan.tasks.by_node, plan.tasks.destinations
        self._layouts: dict[Node, tuple[Buffer, Indices]] = {}
        groups = [group for step in plan.steps if isinstance(step, Batch) for group in step.groups]
        group_of = {task: group for group in groups for task in group.tasks}
        self.read_elsewhere = {
            source
            for task, group in group_of.items()
            for source, _ in task.reads
            if source in self.tasks and group_of[self.tasks[source][0]] is not group
        }

    def get_layout(self, node: Node) -> tuple[Buffer, Indices]:
        node = self.destinations.get(node, node)
        while isinstance(node.op, Store | Update):
            node = node.operands[0]
        if node not in self._layouts:
            is_finite = isinstance(node.op, Input) and node.op.is_finite
            self._layouts[node] = Buffer(node.dtype, node, is_finite=is_finite), get_strides(node)
        return self._layouts[node]

    def is_written(self, node: Node) -> bool:
        is_needed = node in self.destinations or node in self.read_elsewhere
        return is_needed or isinstance(node.op, InMemory | Store | Concat)

    def allocate_buffer(self, node: Node, slowest_first: list[int]) -> None:
        """Allocates a buffer for `node` in the order `slowest_first`, unless it has storage."""
        if (
            node in self.destinations
            or node in self._layouts
            or isinstance(node.op, InMemory | Store)
        ):
            return
        strides = get_dense_strides(node.shape, slowest_first)
        self._layouts[node] = Buffer(node.dtype, count=multiply_indices(node.shape)), strides


def _build_kernel(batch: Batch, storage: _Storage, granularity: Granularity) -> Kernel:
    phases: Phases = []
    ops: list[str] = []
    for level in batch.levels:
        nests: list[Phases] = []
        for group in level:
            terms = Terms()
            builder = _RegionBuilder(group, storage, terms)
            region = builder.build_region()
            ops += builder.ops
            if region.products:
                nests.append([[canonicalize_loops(region, terms)]])
            elif region.sweeps and 0 not in get_extents(region.outer):
                split_phases = split(canonicalize_loops(region, terms), terms, granularity)
                if granularity.keeps_rows:
                    split_phases = [
                        [cache_row_values(part, terms) for part in phase] for phase in split_phases
                    ]
                nests.append(split_phases)
        for concurrent_phases in itertools.zip_longest(*nests, fillvalue=[]):
            phases.append([region for regions in concurrent_phases for region in regions])
    tasks = [task for group in batch.groups for task in group.tasks]
    return Kernel(batch.device, phases, _format_kernel_name(ops), tasks)


def _format_kernel_name(ops: list[str]) -> str:
    """Returns a kernel name made of the last five distinct ATen ops in `ops`."""
    words = (op.removeprefix("aten.").partition(".")[0].strip("_") for op in ops if op)
    return "_".join(list(dict.fromkeys(words))[-5:]) or "copy"


class _RegionBuilder:
    def __init__(self, group: Group, storage: _Storage, terms: Terms):
        self._group, self._storage, self._terms = group, storage, terms
        self._inliner = Inliner(terms, storage.tasks, storage.get_layout)
        self.ops: list[str] = []
        self._tasks = sorted(group.tasks, key=lambda task: task.position)
        shared = _unify_inner_axes(group)
        self._index = {task: substitute_all(task.index, shared) for task in self._tasks}
        # A sort's result has an axis of its own, in place of the one that is sorted.
        self._ranks = {task: make_fresh_position(task.node.shape[-1]) for task in group.sorts}
        self._sorter = Sorter(
            terms,
            [axis for axis in get_free_axes(self._index[self._tasks[-1]]) if axis in group.outer],
        )

    def build_region(self) -> Region:
        if isinstance(self._tasks[0].node.op, Update):
            return self._build_scatter_region(self._tasks[0])
        values = {
            (task, node): self._build_value(task, node)
            for task in self._tasks
            for node in (*reversed(task.byproducts), task.node)
        }
        by_rank = sorted(self._index.values(), key=len, reverse=True)
        axes = get_free_axes(
            [*(position for index in by_rank for position in index), *self._ranks.values()]
        )
        order = self._choose_layout_order(MemoryOrder(walk(values.values())), axes)
        writes = [
            self._build_write(task, node, value, order)
            for (task, node), value in values.items()
            if self._storage.is_written(node) and 0 not in node.shape
        ]
        stores = [task.node for task in self._tasks if isinstance(task.node.op, Store)]
        return build_loop_nest(
            axes, self._group.outer, writes, {self._storage.get_layout(n)[0] for n in stores}
        )

    def _choose_layout_order(self, memory: MemoryOrder, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Returns the order of `axes` in the layout of results, slowest first."""
        if not self._group.products:
            return memory.sort(axes)
        # No operand has both rows and columns, so a matmul's reduction axes would distort the sort.
        order = memory.sort(
            get_free_axes(
                position for task in self._tasks for position in self._get_result_index(task)
            )
        )
        # A block covers one batch element, so batch axes must not be the fastest.
        batch = get_matmul_axes(self._group.products[0], {}).batch
        batch_start = max(
            (position + 1 for position, axis in enumerate(order) if axis not in batch), default=0
        )
        return order[batch_start:] + order[:batch_start]

    def _evaluate(self, task: Task, node: Node) -> list[Term]:
        sources = task.values if node is task.node else (node,)
        values = [
            self._inliner.inline_element(source, self._index[task], node) for source in sources
        ]
        self.ops += [*reversed(self._inliner.ops), node.origin.op]
        self._inliner.ops.clear()
        return values

    def _build_value(self, task: Task, node: Node) -> Term:
        op, index, terms = node.op, self._index[task], self._terms
        value, *others = self._evaluate(task, node)
        if isinstance(op, Sort):
            return self._build_sort(op, value, task)
        if isinstance(op, Product):
            value = self._build_matmul(op, [value, *others], task)
        elif isinstance(op, Reduce) and task not in self._group.columns:
            value = self._build_reduction(op, value, task)
        elif isinstance(op, Scan):
            fold = Fold(
                op.name, frozenset(get_free_axes(index[op.dimension :][:1])), is_running=True
            )
            value = terms.fold(fold, [value], self._group.outer)
        if not isinstance(op, Concat):
            destination = self._storage.destinations.get(node, node)
            self._inliner.computed |= {node: value, destination: value}
        return value

    def _build_matmul(self, op: Product, operands: list[Term], task: Task) -> Term:
        index, terms = self._index[task], self._terms
        reduction_axes = frozenset(get_free_axes(index[dimension] for dimension in op.dimensions))
        fold = Fold(
            "add",
            reduction_axes,
            is_product=True,
            skips_zeros=op.skips_zeros,
            has_windows=op.has_windows,
            narrow=operands[0].dtype if operands[0].dtype is operands[1].dtype else None,
        )
        widened = [terms.map("cast", operand, dtype=task.node.dtype) for operand in operands]
        return terms.fold(fold, widened, get_free_axes(task.get_result_index(index)))

    def _build_sort(self, op: Sort, key: Term, task: Task) -> Term:
        node, position = task.node, self._index[task][-1]
        related_sorts = (
            other_task.node.op
            for other_task in self._group.sorts
            if other_task.values == task.values
        )
        tracks_positions = op._replace(gives_positions=True) in related_sorts
        row = self._sorter.sort(
            op, key, position, (task.shape[-1], node.shape[-1]), tracks_positions
        )
        self._inliner.sorted |= {node: row, self._storage.destinations.get(node, node): row}
        return self._inliner.load_sorted_element(node, self._ranks[task])

    def _get_result_index(self, task: Task) -> Indices:
        rank = [self._ranks[task]] if task in self._ranks else []
        return *task.get_result_index(self._index[task]), *rank

    def _build_reduction(self, op: Reduce, value: Term, task: Task) -> Term:
        dropped = tuple(self._index[task][dimension] for dimension in op.dimensions)
        operands = [value]
        if FOLDS[op.name].takes_position:
            shape = tuple(task.shape[dimension] for dimension in op.dimensions)
            position = compute_offset(dropped, get_contiguous_strides(shape))
            operands.append(
                self._terms.make_iota(
                    position, int32 if get_upper_bound(position) < 2**31 else int64
                )
            )
        fold = Fold(op.name, frozenset(get_free_axes(dropped)))
        result = self._terms.fold(fold, operands, self._group.outer)
        return self._terms.map("cast", result, dtype=task.node.dtype)

    def _build_write(self, task: Task, node: Node, value: Term, order: tuple[Axis, ...]) -> Write:
        index = self._get_result_index(task)
        if isinstance(node.op, Concat):
            index = tuple(
                position + start for position, start in zip(index, task.start, strict=True)
            )
        rank = [_get_layout_rank(position, value, order) for position in index]
        if index and not get_free_axes(index[-1:]) and hint(node.shape[-1]) > _MAX_PLANES:
            rank[-1] = len(order)
        self._storage.allocate_buffer(node, sorted(range(len(index)), key=rank.__getitem__))
        across = node.op.name if isinstance(node.op, Reduce) and task in self._group.columns else ""
        target = self._inliner.load_element(node, index)
        return Write(target, value, self._terms.make_constant(True, bool_), across)

    def _build_scatter_region(self, task: Task) -> Region:
        """Builds a scatter. Iterations that may write one element run in order, without atomics."""
        node, index = task.node, self._index[task]
        assert isinstance(node.op, Update)
        value, mask, *lookups = self._evaluate(task, node)
        target_index = self._inliner.register_lookups(node.op.scatter.target_index, lookups)
        target_index = substitute_all(target_index, bind_axes(task.shape, index))
        parallel = get_free_axes([position for position in target_index if _is_injective(position)])
        serial = tuple(axis for axis in get_free_axes(index) if axis not in parallel)
        target = self._inliner.load_element(node, target_index, during=serial)
        if node.op.scatter.combine:
            value = self._terms.map(node.op.scatter.combine, target, value)
        contiguous_axes = [
            axis for axis in parallel if estimate_stride(target.access.offset, axis) == 1
        ]
        inner = tuple(contiguous_axes[:1]) if serial else ()
        sweep = Sweep(inner, (), (Write(target, value, mask),))
        return Region(tuple(axis for axis in parallel if axis not in inner), serial, (sweep,))


def _get_layout_rank(position: Index, value: Term, order: tuple[Axis, ...]) -> int:
    """Returns the rank in `order` of the fastest axis of `position`.

    Axes along which `value` is broadcast, as for shared heads, count only if there is no other,
    since no load determines their order.
    """
    axes = get_free_axes((position,))
    return max(map(order.index, value.axes.intersection(axes) or axes), default=-1)


def _is_injective(position: Index) -> bool:
    """Returns whether `position` depends on one axis and is injective in it."""
    axes = get_free_axes((position,))
    step = get_stride(position, axes[0]) if len(axes) == 1 else None
    return (
        step is not None
        and not get_lookups((position,))
        and (get_lower_bound(step) > 0 or get_upper_bound(step) < 0)
    )


def _unify_inner_axes(group: Group) -> dict[Variable, Index]:
    """Maps unrelated sweeps of equal extents to the same axes, so that equal terms are shared."""
    if len(group.axes) < len(group.outer) + 2:
        return {}
    nests = dict.fromkeys(
        tuple(axis for axis in get_free_axes(task.index) if axis not in group.outer)
        for task in group.tasks
    )
    uses = collections.Counter(axis for nest in nests for axis in nest)
    first: dict[Indices, tuple[Axis, ...]] = {}
    values: dict[Variable, Index] = {}
    for nest in nests:
        if all(uses[axis] == 1 for axis in nest):
            values.update(zip(nest, first.setdefault(get_extents(nest), nest), strict=True))
    return values
