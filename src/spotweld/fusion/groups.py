"""Groups of tasks and fallback calls, kept in topological order while they merge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from spotweld.fusion.tasks import Task
from spotweld.graph.nodes import Node
from spotweld.index.expr import Axis, Index

# A search that would visit more dependencies than this stops, and the merge is rejected.
_MAX_SEARCH_EDGES = 400


class Link(NamedTuple):
    """Two tasks that access one array, and the offset of each in terms of its own axes.

    They can share a loop only if the offsets are the same in every iteration.
    """

    first: Task
    first_offset: Index
    second: Task
    second_offset: Index


# None stands for a dependency that no shared loop can satisfy.
Links = list[Link | None]


@dataclass(slots=True, eq=False, repr=False)
class Group:
    """A step of the plan: tasks that share one loop nest, or else one node that the host runs."""

    position: int
    host: Node | None = None
    tasks: list[Task] = field(default_factory=list)
    before: dict[Group, Links] = field(default_factory=dict)
    after: dict[Group, Links] = field(default_factory=dict)
    axes: set[Axis] = field(default_factory=set)
    outer: frozenset[Axis] = frozenset()  # The axes of a row, which every task has.
    cost: int = 0
    elements: int = 0  # Of the largest task.
    # Whether a reduction or scan has determined the outer axes, which no merge may then change.
    is_fixed: bool = False
    has_store: bool = False
    may_fail: bool = False
    # Whether any task in the group takes a reduction's result from the group itself.
    uses_own_reduction: bool = False
    # Reductions over the rows, whose results exist only once the whole nest has run.
    columns: set[Task] = field(default_factory=set)
    products: list[Task] = field(default_factory=list)
    scans: list[Task] = field(default_factory=list)
    sorts: list[Task] = field(default_factory=list)

    def __repr__(self) -> str:
        return repr(self.host or self.tasks[0].node)


def add_dependency(later: Group, earlier: Group, link: Link | None = None) -> None:
    if earlier not in later.before:
        later.before[earlier] = earlier.after[later] = []
    later.before[earlier].append(link)


def make_adjacent(first: Group, second: Group) -> int | None:
    """Reorders groups so that `first` and `second` can merge, and returns the merged position.

    Returns None if a third group may lie on a path between them.
    """
    early, late = (first, second) if first.position < second.position else (second, first)
    ancestors = _search(late, early, lambda group: group.before)
    if ancestors is None:
        return None
    if not ancestors:
        return early.position
    descendants = _search(early, late, lambda group: group.after)
    if descendants is None:
        return None
    if not descendants:
        return late.position
    moved = [*ancestors, early, late, *descendants]
    for group, position in zip(moved, sorted(group.position for group in moved), strict=True):
        group.position = position
    return early.position


def _search(
    start: Group, end: Group, neighbours: Callable[[Group], dict[Group, Links]]
) -> list[Group] | None:
    """Returns the groups between `start` and `end` that are reachable from `start`, in order."""
    lowest, highest = sorted((start.position, end.position))
    reached, seen, budget = [start], {start}, _MAX_SEARCH_EDGES + len(start.tasks) + start.cost
    for group in reached:
        budget -= len(neighbours(group))
        if budget < 0 or (group is not start and end in neighbours(group)):
            return None
        for neighbour in neighbours(group):
            if lowest < neighbour.position < highest and neighbour not in seen:
                seen.add(neighbour)
                reached.append(neighbour)
    return sorted(reached[1:], key=lambda group: group.position)


def absorb(destination: Group, source: Group) -> None:
    """Moves the tasks, dependencies and flags of `source` into `destination`."""
    for earlier, links in source.before.items():
        del earlier.after[source]
        if earlier is not destination:
            earlier.after[destination] = destination.before[earlier] = _extend_links(
                destination.before.get(earlier), links
            )
    for later, links in source.after.items():
        del later.before[source]
        if later is not destination:
            later.before[destination] = destination.after[later] = _extend_links(
                destination.after.get(later), links
            )
    destination.tasks += source.tasks
    destination.products += source.products
    destination.scans += source.scans
    destination.sorts += source.sorts
    destination.axes |= source.axes
    destination.columns |= source.columns
    destination.is_fixed |= source.is_fixed
    destination.has_store |= source.has_store
    destination.may_fail |= source.may_fail
    destination.uses_own_reduction |= source.uses_own_reduction
    destination.cost += source.cost
    destination.elements = max(destination.elements, source.elements)
    source.tasks = []


def _extend_links(links: Links | None, new_links: Links) -> Links:
    if links is None:
        return new_links
    links += new_links
    return links
