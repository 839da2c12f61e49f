"""The topological sort that every stage uses."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from spotweld.errors import CompilerError

Item = TypeVar("Item", bound=Hashable)


def sort_topologically(
    items: Iterable[Item], dependencies: Callable[[Item], Iterable[Item]]
) -> list[Item]:
    """Returns `items`, each after its `dependencies`, and otherwise in their original order.

    `items` may be a subset of a graph: a dependency through outside nodes counts too.
    """
    position = {item: index for index, item in enumerate(items)}
    vertices, item_count = list(position), len(position)
    users: dict[Item, list[Item]] = {}
    pending_counts: dict[Item, int] = {}
    for item in vertices:
        needed = dict.fromkeys(dependencies(item))
        pending_counts[item] = len(needed)
        for dependency in needed:
            users.setdefault(dependency, []).append(item)
            if dependency not in position:
                # Negative, so that an outside node never delays an item that is ready.
                position[dependency] = -len(vertices) - 1
                vertices.append(dependency)
    ready = sorted(position[item] for item in vertices if not pending_counts[item])
    order: list[Item] = []
    while ready:
        priority = heapq.heappop(ready)
        item = vertices[priority if priority >= 0 else -priority - 1]
        if priority >= 0:
            order.append(item)
        for user in users.get(item, ()):
            pending_counts[user] -= 1
            if not pending_counts[user]:
                heapq.heappush(ready, position[user])
    if len(order) < item_count:
        cycle = _find_cycle(pending_counts, dependencies)
        raise CompilerError(f"dependency cycle: {' -> '.join(map(repr, cycle))}")
    return order


def _find_cycle(
    pending_counts: dict[Item, int], dependencies: Callable[[Item], Iterable[Item]]
) -> list[Item]:
    path: dict[Item, int] = {}
    item = next(item for item, count in pending_counts.items() if count)
    while item not in path:
        path[item] = len(path)
        item = next(dependency for dependency in dependencies(item) if pending_counts[dependency])
    return [*list(path)[path[item] :], item]
