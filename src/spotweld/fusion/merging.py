"""Merges two groups into one loop nest, or returns the reason for rejecting the merge."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping

from spotweld.fusion.alignment import Alignment
from spotweld.fusion.chains import can_share, get_matmul_axes
from spotweld.fusion.groups import Group, Link, absorb, make_adjacent
from spotweld.fusion.tasks import MAX_BODY_COST, Task
from spotweld.graph.folds import FOLDS
from spotweld.graph.nodes import InMemory, Product, Reduce, Scan, Sort, Store, Update
from spotweld.index.algebra import substitute
from spotweld.index.expr import Axis, Index, Variable, multiply_indices
from spotweld.index.shapes import (
    bind_axes,
    compute_offset,
    drop_dimensions,
    estimate_stride,
    estimate_volume,
    get_axes,
    get_extents,
    get_free_axes,
    make_fresh_position,
    substitute_all,
)

# A group with more axes has many unrelated sweeps. As separate regions, those can share code.
_MAX_AXES = 16
# A column reduction shares a pass over rows only if there are enough rows to divide among threads,
# or so few elements that one thread would run it anyway.
_MIN_SHARED_ROWS = 16
_SERIAL_ELEMENTS = 1 << 16

Values = Mapping[Variable, Index]


class RejectReason(enum.Enum):
    SIZE = "the kernel would be too large to compile quickly"
    WHOLE = "it needs the whole of the other result first"
    ELEMENTS = "it reads other elements than the same iteration computes"
    ROWS = "they reduce over different axes"
    PARALLELISM = "together they would run on fewer threads"
    ORDER = "other work has to run between them"
    CHECK = "an input must not change until every index and divisor has been checked"
    DEVICE = "they are on different devices"
    PRODUCT = "a product runs quicker in blocks of its own"
    MEMORY = "together they would raise peak memory"


def start_group(task: Task, position: int) -> Group:
    group = Group(position, tasks=[task], cost=task.cost, elements=estimate_volume(task.shape))
    task.position = position
    task.index = tuple(map(make_fresh_position, task.shape))
    op, row = task.node.op, task.get_result_index(task.index)
    if isinstance(op, Scan):
        row = drop_dimensions(row, (op.dimension,))
    group.axes = {component for component in task.index if isinstance(component, Axis)}
    group.outer = frozenset(group.axes.intersection(row))
    group.is_fixed = isinstance(op, Reduce | Scan | Sort)
    group.has_store, group.may_fail = isinstance(op, Store), task.may_fail
    kinds = Product, Scan, Sort
    group.products, group.scans, group.sorts = ([task] * isinstance(op, kind) for kind in kinds)
    return group


def merge(destination: Group, source: Group, shared: Link | None = None) -> RejectReason | None:
    """Moves the tasks of `source` into `destination`, or returns the reason for rejection.

    `shared` is a read that both make, which aligns groups that do not depend on each other.
    """
    dependencies = destination.before.get(source) or destination.after.get(source) or []
    if refusal := _check_merge_preconditions(destination, source, dependencies):
        return refusal
    links = [link for link in dependencies if link]
    values = _align(destination, source, links or ([shared] if shared else []))
    if values is None:
        return RejectReason.ELEMENTS
    rows = _choose_outer_axes(destination, source, values, links)
    if isinstance(rows, RejectReason):
        return rows
    position = make_adjacent(destination, source)
    if position is None:
        return RejectReason.ORDER
    for group in (destination, source):
        if not group.axes.isdisjoint(values):
            group.axes = set(_substitute_axes(group.axes, values))
            for task in group.tasks:
                task.index = substitute_all(task.index, values)
    destination.position, (destination.outer, columns) = position, rows
    destination.columns |= columns
    destination.uses_own_reduction |= bool(_find_used_reductions(links))
    absorb(destination, source)
    return None


def _check_merge_preconditions(
    destination: Group, source: Group, dependencies: list[Link | None]
) -> RejectReason | None:
    first, second = destination.tasks[0], source.tasks[0]
    if first.device != second.device:
        return RejectReason.DEVICE
    if destination.cost + source.cost > MAX_BODY_COST:
        return RejectReason.SIZE
    if (destination.has_store and source.may_fail) or (source.has_store and destination.may_fail):
        return RejectReason.CHECK
    scatters = isinstance(first.node.op, Update) or isinstance(second.node.op, Update)
    if scatters or None in dependencies:
        return RejectReason.WHOLE
    return None


def _align(destination: Group, source: Group, links: list[Link]) -> Values | None:
    """Returns an axis substitution that equates the two offsets of all `links`, or None."""
    alignment = Alignment(settled=destination.axes)
    for first, first_offset, second, second_offset in links:
        if not alignment.equate(
            _map_to_group_axes(first, first_offset), _map_to_group_axes(second, second_offset)
        ):
            return None
    # Distinct axes of a task must stay distinct, or x + x.T would become 2 * diagonal(x).
    for group in (destination, source):
        for task in () if group.axes.isdisjoint(alignment.values) else group.tasks:
            axes = get_free_axes(substitute_all(task.index, alignment.values))
            if multiply_indices(get_extents(axes)) != multiply_indices(task.shape):
                return None
    return alignment.values


def _map_to_group_axes(task: Task, task_offset: Index) -> Index:
    return substitute(task_offset, bind_axes(task.shape, task.index))


def _substitute_axes(axes: Iterable[Axis], values: Values) -> frozenset[Axis]:
    return frozenset(get_free_axes([values.get(axis, axis) for axis in axes]))


def _find_used_reductions(links: list[Link]) -> set[Task]:
    return {link.first for link in links if isinstance(link.first.node.op, Reduce)}


def _choose_outer_axes(
    destination: Group, source: Group, values: Values, links: list[Link]
) -> tuple[frozenset[Axis], set[Task]] | RejectReason:
    """Returns the outer axes of the merged nest, and the reductions that run across its rows."""
    used = _find_used_reductions(links)
    if not (used.isdisjoint(destination.columns) and used.isdisjoint(source.columns)):
        return RejectReason.WHOLE
    rows = {group: _substitute_axes(group.outer, values) for group in (destination, source)}
    axes = {group: _substitute_axes(group.axes, values) for group in (destination, source)}
    outer, all_axes = rows[destination] & rows[source], axes[destination] | axes[source]
    if len(all_axes) > _MAX_AXES:
        return RejectReason.SIZE
    if destination.products or source.products:
        return (outer, set()) if _can_merge_matmuls(rows, outer, values) else RejectReason.PRODUCT
    if _may_serialize(destination, source, axes):
        return RejectReason.PARALLELISM
    if any(_is_split(scan, values) for group in rows for scan in group.scans):
        return RejectReason.ELEMENTS
    if outer != all_axes and any(_is_partly_reused(link, outer, values) for link in links):
        return RejectReason.ELEMENTS
    if all(rows[group] == outer for group in rows if group.is_fixed):
        # Without a reduction to share, only a row's own values are worth computing in its loop.
        is_nested = outer == all_axes or (outer and outer in axes.values())
        return (
            (outer, set())
            if destination.is_fixed or source.is_fixed or is_nested
            else RejectReason.ELEMENTS
        )
    for row_group, column_group in ((destination, source), (source, destination)):
        columns = _find_column_reductions(column_group, rows[row_group], values)
        if (
            row_group.is_fixed
            and not (row_group.scans or row_group.sorts)
            and columns
            and used.isdisjoint(columns)
        ):
            return rows[row_group], columns
    return RejectReason.ROWS


def _may_serialize(
    destination: Group, source: Group, axes: Mapping[Group, frozenset[Axis]]
) -> bool:
    """Returns whether the merge may lose parallelism: one thread scans or sorts a whole row."""
    if sorted_sizes := [estimate_volume(task.shape) for task in destination.sorts + source.sorts]:
        return max(destination.elements, source.elements) > max(
            4 * max(sorted_sizes), _SERIAL_ELEMENTS
        )
    return any(group.scans and axes[group] != axes[destination] | axes[source] for group in axes)


def _is_split(scan: Task, values: Values) -> bool:
    """Returns whether `values` splits the axis of `scan`, which must stay one ordered loop."""
    assert isinstance(scan.node.op, Scan)
    return len(get_free_axes([substitute(scan.index[scan.node.op.dimension], values)])) > 1


def _can_merge_matmuls(
    rows: Mapping[Group, frozenset[Axis]], outer: frozenset[Axis], values: Values
) -> bool:
    """Returns whether the groups in `rows`, which contain matmuls, can share the `outer` axes.

    The steps of a block may run in a different order from the tasks, so none may be a store.
    """
    if any(group.scans or group.has_store or group.columns for group in rows):
        return False
    # A sorted row is live only during the step that produces it, which must be the last.
    last = max(task.position for group in rows for task in group.products)
    if any(task.position < last for group in rows for task in group.sorts):
        return False
    if any(group.is_fixed and rows[group] != outer for group in rows):
        return False
    results = (task.get_result_index(task.index) for group in rows for task in group.tasks)
    result_axes = _substitute_axes(
        get_free_axes(component for result in results for component in result), values
    )
    products = [get_matmul_axes(task, values) for group in rows for task in group.products]
    return can_share(products, outer, result_axes)


def _is_partly_reused(link: Link, outer: frozenset[Axis], values: Values) -> bool:
    """Returns whether the reader of `link` would recompute the producer in extra inner loops."""
    producer_axes, consumer_axes = (
        set(get_free_axes(substitute_all(index, values)))
        for index in (link.first.get_result_index(link.first.index), link.second.index)
    )
    return outer < producer_axes < consumer_axes


def _find_column_reductions(group: Group, rows: frozenset[Axis], values: Values) -> set[Task]:
    """Returns the reductions of `group`, if all reduce across `rows` and can share their pass."""
    if group.uses_own_reduction or group.scans or group.sorts or group.columns or not rows:
        return set()
    columns = set()
    for task in group.tasks:
        index = substitute_all(task.index, values)
        axes = set(get_free_axes(index))
        if not axes >= rows:
            return set()
        if isinstance(task.node.op, Reduce):
            is_serial = estimate_volume(task.shape) <= _SERIAL_ELEMENTS
            is_parallel = estimate_volume(get_extents(rows)) >= _MIN_SHARED_ROWS
            fits = axes.difference(get_free_axes(task.get_result_index(index))) == rows
            streams = not rows.issuperset(
                get_free_axes((index[_find_contiguous_dimension(task)],))[-1:]
            )
            if not (FOLDS[task.node.op.name].is_pointwise and fits and streams):
                return set()
            if not (is_serial or is_parallel):
                return set()
            columns.add(task)
    return columns


def _find_contiguous_dimension(task: Task) -> int:
    """Returns the dimension along which the data of `task` is most likely contiguous."""
    axes = {
        dimension: axis
        for dimension, axis in enumerate(get_axes(task.shape))
        if isinstance(axis, Axis)
    }
    for source, index in task.reads:
        if isinstance(source.op, InMemory) and len(get_free_axes(index)) == len(axes):
            read_offset = compute_offset(index, source.op.strides)
            return min(axes, key=lambda dimension: estimate_stride(read_offset, axes[dimension]))
    return max(axes)
