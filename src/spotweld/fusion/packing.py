"""Packs groups that do not depend on each other into one launch."""

from __future__ import annotations

from dataclasses import dataclass, field

from spotweld.fusion.grouping import RejectedFusion
from spotweld.fusion.groups import Group
from spotweld.fusion.merging import RejectReason
from spotweld.graph.nodes import Call, Concat, Materialize, Node
from spotweld.index.shapes import estimate_volume

# The maximum allocation of one launch. Its outputs are allocated before it starts, and its inputs
# are not freed until it ends, so a larger launch raises peak memory.
_MAX_BATCH_BYTES = 64 << 20
# A group that allocates at most this much may always join a launch.
_NEGLIGIBLE_BYTES = 1 << 20
# A group that allocates more than this takes far longer than a launch, so it joins none.
_MAX_JOINING_BYTES = 8 << 20
# A launch's later levels only finish reductions, on data at least this many times smaller.
_MIN_EPILOGUE_RATIO = 8
_MAX_LEVELS = 3


@dataclass(eq=False)
class Batch:
    """The groups of one kernel, in levels. A group depends only on those of earlier levels."""

    device: str
    levels: list[list[Group]] = field(default_factory=list)
    allocated: set[Node] = field(default_factory=set)  # The tensors that it allocates.
    allocated_bytes: int = 0

    @property
    def groups(self) -> list[Group]:
        return [group for level in self.levels for group in level]


def pack(
    groups: list[Group], destinations: dict[Node, Node], refused: list[RejectedFusion]
) -> list[Node | Batch]:
    steps: list[Node | Batch] = []
    packer = _Packer(destinations, refused)
    for group in _sink_fills(groups):
        node = group.host
        if node is None:
            packer.add(group)
            continue
        # Views and bookkeeping on existing tensors need not end the sequence of kernels.
        is_library_call = isinstance(node.op, Call) and node.op.is_library_call
        if is_library_call or any(earlier in packer.positions for earlier in group.before):
            steps += packer.batches
            packer = _Packer(destinations, refused)
        steps.append(node)
    return steps + packer.batches


def _get_filled_concat(group: Group) -> Node | None:
    """Returns the concat that `group` only fills with constants, such as zero padding, or None."""
    if group.host or group.before or any(task.reads for task in group.tasks):
        return None
    node, *others = {task.node for task in group.tasks}
    return node if isinstance(node.op, Concat) and not others else None


def _sink_fills(groups: list[Group]) -> list[Group]:
    """Moves each constant fill after a computed operand of its concat, to delay the allocation."""
    sort_keys = {group: float(index) for index, group in enumerate(groups)}
    computed = (group for group in reversed(groups) if not _get_filled_concat(group))
    writers = {task.node: sort_keys[group] for group in computed for task in group.tasks}
    for group in groups:
        if (concat := _get_filled_concat(group)) and concat in writers:
            readers = (sort_keys[reader] - 1 for reader in group.after)
            sort_keys[group] = max(sort_keys[group], min([writers[concat], *readers]) + 0.5)
    return sorted(groups, key=sort_keys.__getitem__)


class _Packer:
    """Packs the groups between two fallback calls."""

    def __init__(self, destinations: dict[Node, Node], refused: list[RejectedFusion]):
        self._destinations, self._refused = destinations, refused
        self.batches: list[Batch] = []
        self.positions: dict[Group, tuple[int, int]] = {}  # The batch and level of each group.
        self._allocations: dict[Node | None, tuple[int, int]] = {}  # The same, of each allocation.

    def add(self, group: Group) -> None:
        allocations = {
            task.node: estimate_volume(task.node.shape) * task.node.dtype.bytes
            for task in group.tasks
            if task.node in self._destinations or isinstance(task.node.op, Materialize | Concat)
        }
        batch_index, level = self._find_earliest_position(group)
        if batch_index < len(self.batches) and not self._can_join(batch_index, group, allocations):
            last = len(self.batches) - 1
            joins_last = batch_index < last and self._can_join(last, group, allocations)
            batch_index, level = last if joins_last else last + 1, 0
        if batch_index == len(self.batches):
            self.batches.append(Batch(group.tasks[0].device))
        batch = self.batches[batch_index]
        if level == len(batch.levels):
            batch.levels.append([])
        batch.levels[level].append(group)
        batch.allocated_bytes += _count_added_bytes(batch, allocations)
        batch.allocated.update(allocations)
        self.positions[group] = batch_index, level
        for node in allocations:
            self._allocations.setdefault(node, (batch_index, level))

    def _find_earliest_position(self, group: Group) -> tuple[int, int]:
        earliest = self._allocations.get(_get_filled_concat(group), (0, 0))
        for earlier in group.before:
            if earlier in self.positions:
                batch_index, level = self.positions[earlier]
                finishes = level + 1 < _MAX_LEVELS and _is_reduction_epilogue(group, earlier)
                earliest = max(
                    earliest, (batch_index, level + 1) if finishes else (batch_index + 1, 0)
                )
        return earliest

    def _can_join(self, batch_index: int, group: Group, allocations: dict[Node, int]) -> bool:
        batch, task = self.batches[batch_index], group.tasks[0]
        if batch.device != task.device:
            return False
        added_bytes = _count_added_bytes(batch, allocations)
        is_full = (
            added_bytes > _NEGLIGIBLE_BYTES
            and batch.allocated_bytes + added_bytes > _MAX_BATCH_BYTES
        )
        if is_full or added_bytes > _MAX_JOINING_BYTES:
            self._refused.append(
                RejectedFusion(batch.levels[0][0].tasks[0].node, task.node, RejectReason.MEMORY)
            )
            return False
        return True


def _count_added_bytes(batch: Batch, allocations: dict[Node, int]) -> int:
    return sum(size for node, size in allocations.items() if node not in batch.allocated)


def _is_reduction_epilogue(group: Group, earlier: Group) -> bool:
    """Returns whether `group` only does a little work on the reduction results of `earlier`."""
    return earlier.is_fixed and group.elements * _MIN_EPILOGUE_RATIO <= earlier.elements
