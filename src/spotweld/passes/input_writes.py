"""Finds the scatters that can overwrite an input in place, and the copies that this needs.

The *versions* of an input are its initial value and the result of each scatter that leads to its
stored value. They share one buffer, so a version must be read before the next scatter runs.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from spotweld.graph.analysis import get_output_nodes, get_strides
from spotweld.graph.nodes import Call, Graph, InMemory, Materialize, Node, Scatter, Store, View
from spotweld.index.expr import multiply_indices
from spotweld.index.shapes import estimate_volume


@dataclass
class InputWrites:
    # The scatters that run in place, and the stores that they replace.
    in_place: set[Node] = field(default_factory=set)
    # Values that are computed from a version and used after it has been overwritten.
    copied: set[Node] = field(default_factory=set)
    # Copies of a version for fallback calls, which can read the input's memory instead.
    elided: set[Node] = field(default_factory=set)


def find_input_writes(graph: Graph, users: dict[Node, list[Node]]) -> InputWrites:
    chains = {node: _find_chain(node) for node in graph.nodes if isinstance(node.op, Store)}
    scatters = {scatter for chain in chains.values() for scatter in chain}
    analysis, writes = _VersionAnalysis(graph, users, scatters), InputWrites()
    for store, chain in chains.items():
        if chain:
            analysis.add_chain(store, chain, writes)
    return writes


def _find_chain(store: Node) -> list[Node]:
    """Returns the scatters from the target of `store` to its value; [] if another op intervenes."""
    (target, version), chain = store.operands, []
    while isinstance(version.op, Scatter):
        chain.append(version)
        version = version.operands[0]
    return chain[::-1] if version is target else []


class _VersionAnalysis:
    def __init__(self, graph: Graph, users: dict[Node, list[Node]], scatters: set[Node]):
        self._users, self._scatters = users, scatters
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._outputs = set(get_output_nodes(graph))

    def add_chain(self, store: Node, chain: list[Node], writes: InputWrites) -> None:
        """Adds `chain` to `writes` if running it in place is legal and saves work."""
        target, copied, elided = store.operands[0], set[Node](), set[Node]()
        for scatter in chain:
            live_values = self._find_live_values(scatter, store)
            if live_values is None:
                return
            copied |= live_values
            elided.update(
                user
                for user in self._users[scatter.operands[0]]
                if user.op == Materialize(get_strides(target))
                and self._is_read_before(user, scatter)
            )
        operands = {operand for scatter in chain for operand in scatter.operands}
        copied_elements = sum(estimate_volume(node.shape) for node in copied - operands)
        # A dynamic input may be far larger than its example.
        is_static = isinstance(multiply_indices(target.shape), int)
        if not is_static or copied_elements < len(chain) * estimate_volume(target.shape):
            writes.in_place.update(chain, [store])
            writes.copied |= copied
            writes.elided |= elided

    def _find_live_values(self, scatter: Node, store: Node) -> set[Node] | None:
        """Returns the values derived from the base of `scatter` that are used after it starts.

        Returns None if one of them is the base itself or an alias of it.
        """
        version, live_values = scatter.operands[0], set[Node]()
        derived, visited = [version], {version}
        for node in derived:
            for user in self._users[node]:
                if node is version and user in (scatter, store) and node not in user.operands[1:]:
                    continue
                if user in self._scatters or self._position[user] > self._position[scatter]:
                    if node is version or isinstance(node.op, InMemory):
                        return None
                    live_values.add(node)
                elif user not in visited and not _has_new_memory(user):
                    visited.add(user)
                    derived.append(user)
        return live_values

    def _is_read_before(self, copy: Node, scatter: Node) -> bool:
        """Returns whether only fallback calls before `scatter` read `copy` and its views."""
        aliases = [copy]
        for node in aliases:
            if node in self._outputs:
                return False
            for user in self._users[node]:
                if isinstance(user.op, View):
                    aliases.append(user)
                    continue
                is_reader = isinstance(user.op, Call) and _has_new_memory(user)
                if not is_reader or self._position[user] > self._position[scatter]:
                    return False
        return True


def _has_new_memory(node: Node) -> bool:
    return isinstance(node.op, Materialize) or (isinstance(node.op, Call) and not node.op.aliases)
