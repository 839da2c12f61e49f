"""Fuses tasks with their producers and siblings, in one pass in program order."""

from __future__ import annotations

from typing import NamedTuple

from spotweld.fusion.groups import Group, Link, add_dependency
from spotweld.fusion.merging import RejectReason, merge, start_group
from spotweld.fusion.tasks import Task, Tasks
from spotweld.graph.analysis import find_input_updates, find_memory_owners, find_overwritten_nodes
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import (
    Bind,
    Call,
    CallKind,
    Concat,
    Graph,
    Input,
    Node,
    Product,
    Store,
    Update,
    View,
)
from spotweld.graph.ordering import sort_topologically
from spotweld.index.algebra import memoize
from spotweld.index.expr import Index, Indices, get_constant_part
from spotweld.index.shapes import (
    compute_offset,
    estimate_volume,
    get_axes,
    get_contiguous_strides,
    get_free_axes,
)

# These bound the merges that one task tries: with its producers, and with the latest earlier
# readers (siblings) of each of its largest inputs.
_MAX_PRODUCERS = 32
_MAX_SIBLINGS = 2
_MAX_SHARED_INPUTS = 6
# With more checks than this, later writes wait for an update that follows them all. That keeps the
# number of dependencies linear.
_MAX_PENDING_CHECKS = 8
# Calls that cannot raise on any element value.
_NEVER_RAISING = (
    CallKind.PRODUCT,
    CallKind.CONVOLUTION,
    CallKind.ATTENTION,
    CallKind.SORT,
)


class RejectedFusion(NamedTuple):
    earlier: Node
    later: Node
    reason: RejectReason


def group_tasks(graph: Graph, tasks: Tasks) -> tuple[list[Group], list[RejectedFusion]]:
    """Returns the groups of `tasks` in topological order, and the rejected fusions."""
    grouper = _Grouper(graph, tasks)
    for node in graph.nodes:
        if isinstance(node.op, Call | View | Bind):
            grouper.add_host(node)
        for task in tasks.by_node.get(node, ()):
            if task.node is node:
                grouper.add_task(task)
    live_groups = [group for group in grouper.groups if group.host or group.tasks]
    live_groups.sort(key=lambda group: group.position)
    refused = [
        RejectedFusion(earlier.node, later.node, reason)
        for earlier, later, reason in grouper.refused
        if grouper.group_of[earlier] is not grouper.group_of[later]
    ]
    return sort_topologically(live_groups, lambda group: group.before), refused


@memoize
def _flatten_index(index: Indices, shape: Indices) -> Index:
    return compute_offset(index, get_contiguous_strides(shape))


@memoize
def _has_all_axes(index: Indices, shape: Indices) -> bool:
    """Returns whether `index` varies along every axis of the task's `shape`."""
    return len(get_free_axes(index)) == len(get_free_axes(get_axes(shape))) > 0


class _Grouper:
    def __init__(self, graph: Graph, tasks: Tasks):
        self.groups: list[Group] = []
        self.group_of: dict[Task, Group] = {}
        self.refused: list[tuple[Task, Task, RejectReason]] = []
        self._writers = tasks.by_node | {
            destination: tasks.by_node[node] for node, destination in tasks.destinations.items()
        }
        self._hosts: dict[Node, Group] = {}
        self._last_call: Group | None = None
        self._last_bind: Group | None = None
        self._owners = find_memory_owners(graph)
        mutated = {owner for node in find_overwritten_nodes(graph) for owner in self._owners[node]}
        # For each piece of memory that will be overwritten, its readers so far, each with the node
        # that it read and the index.
        self._old_readers: dict[Node, list[tuple[Task | Group, Node, Indices]]] = {
            owner: [] for owner in mutated
        }
        self._input_updates = find_input_updates(graph)
        self._checks: list[Task] = []
        self._last_raising_call: Group | None = None
        self._last_pieces: dict[Node, Task] = {}
        self._siblings: dict[tuple[Node, int], list[tuple[Task, Index]]] = {}

    def add_host(self, node: Node) -> None:
        group = self._hosts[node] = Group(len(self.groups), host=node)
        self._register_group(group)
        for operand in node.operands:
            self._wait_for(group, operand)
            self._record_read(group, operand, ())
        if isinstance(node.op, Call):
            if self._last_call:
                add_dependency(group, self._last_call)
            self._last_call = group
            if node.op.has_effects and node.op.kind not in _NEVER_RAISING:
                self._last_raising_call = group
            # A call with no tensor result may assert the range of a size that came from data. Later
            # kernels rely on that range, so they wait for the call.
            self._last_bind = group if self._last_bind and node.dtype is opaque else self._last_bind
        elif isinstance(node.op, Bind) and not isinstance(node.operands[0].op, Input):
            self._last_bind = group

    def add_task(self, task: Task) -> None:
        group = self.group_of[task] = start_group(task, len(self.groups))
        self._register_group(group)
        saved_bytes: dict[Task, int] = {}
        if isinstance(task.node.op, Store | Update):
            self._wait_for_readers(task)
        if isinstance(task.node.op, Store) or task.node in self._input_updates:
            self._wait_for_checks(task)
        self._checks += [task] * task.may_fail
        for source, index in task.reads:
            self._record_read(task, source, index)
            writers = self._writers.get(source, ())
            if len(writers) == 1 and not isinstance(source.op, Update):
                result_index = writers[0].get_result_index(get_axes(writers[0].shape))
                # A sorted row is complete in scratch, so its readers need to match only the row.
                shape = source.shape[: len(result_index)]
                link = Link(
                    writers[0],
                    _flatten_index(result_index, shape),
                    task,
                    _flatten_index(index[: len(result_index)], shape),
                )
                add_dependency(group, self.group_of[writers[0]], link)
                saved_bytes[writers[0]] = estimate_volume(source.shape) * source.dtype.bytes
            else:
                self._wait_for(group, source)
        producers = sorted(saved_bytes, key=saved_bytes.__getitem__, reverse=True)
        for producer in producers[:_MAX_PRODUCERS]:
            self._try_merge(producer, task)
        if not isinstance(task.node.op, Product):
            self._join_siblings(task)
        if isinstance(task.node.op, Concat) and task.shape[-1] == 1:
            self._join_interleaved(task)

    def _register_group(self, group: Group) -> None:
        self.groups.append(group)
        # The group's sizes may come from data, so it waits for the latest symbol to be bound.
        if self._last_bind:
            add_dependency(group, self._last_bind)

    def _wait_for(self, group: Group, source: Node) -> None:
        if source in self._hosts:
            add_dependency(group, self._hosts[source])
        for writer in self._writers.get(source, ()):
            add_dependency(group, self.group_of[writer])

    def _wait_for_checks(self, task: Task) -> None:
        """Orders the input write `task` after every earlier check and call that may raise."""
        group = self.group_of[task]
        for check in self._checks:
            add_dependency(group, self.group_of[check])
        if self._last_raising_call:
            add_dependency(group, self._last_raising_call)
        if len(self._checks) > _MAX_PENDING_CHECKS and isinstance(task.node.op, Update):
            self._checks = [task]

    def _record_read(self, reader: Task | Group, source: Node, index: Indices) -> None:
        for owner in self._owners.get(source, ()) if self._old_readers else ():
            if owner in self._old_readers:
                self._old_readers[owner].append((reader, source, index))

    def _wait_for_readers(self, task: Task) -> None:
        """Orders the store `task` after each read of the old value, or in the same iteration."""
        target, group = task.node.operands[0], self.group_of[task]
        self._wait_for(group, target)
        store_offset = _flatten_index(get_axes(target.shape), target.shape)
        (owner,) = self._owners[target]
        for reader, source, index in self._old_readers[owner]:
            if isinstance(reader, Group):
                add_dependency(group, reader)
            elif source is target:
                link = Link(reader, _flatten_index(index, target.shape), task, store_offset)
                add_dependency(group, self.group_of[reader], link)
            else:
                add_dependency(group, self.group_of[reader])
        self._old_readers[owner] = []

    def _join_siblings(self, task: Task) -> None:
        """Tries to merge `task` with earlier readers of the same data, found by hashing."""
        shared = [
            (source, index) for source, index in task.reads if _has_all_axes(index, task.shape)
        ]
        shared.sort(key=lambda read: -read[0].dtype.bytes)
        for source, index in shared[:_MAX_SHARED_INPUTS]:
            read_offset = _flatten_index(index, source.shape)
            earlier = self._siblings.setdefault((source, get_constant_part(read_offset)), [])
            for sibling, sibling_offset in earlier[-_MAX_SIBLINGS:]:
                # Across a fallback call, one of the two results would stay live for longer.
                is_small = 4 * estimate_volume(task.node.shape) <= estimate_volume(task.shape)
                if is_small or sibling.calls_before == task.calls_before:
                    self._try_merge(sibling, task, Link(sibling, sibling_offset, task, read_offset))
            earlier.append((task, read_offset))

    def _join_interleaved(self, task: Task) -> None:
        """Tries to merge concat operands that interleave in memory, such as complex parts."""
        previous, self._last_pieces[task.node] = self._last_pieces.get(task.node), task
        if previous and previous.shape == task.shape:
            element_offset = _flatten_index(get_axes(task.shape), task.shape)
            self._try_merge(previous, task, Link(previous, element_offset, task, element_offset))

    def _try_merge(self, earlier: Task, later: Task, shared: Link | None = None) -> None:
        destination, source = self.group_of[earlier], self.group_of[later]
        if destination is source:
            return
        # The smaller group moves, so no task moves more than a logarithmic number of times.
        if len(destination.tasks) < len(source.tasks):
            destination, source = source, destination
        moved = source.tasks
        if refusal := merge(destination, source, shared):
            self.refused.append((earlier, later, refusal))
        else:
            self.group_of.update(dict.fromkeys(moved, destination))
