"""Finds results that can overwrite an intermediate which their kernel is the last to read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from spotweld.graph.analysis import find_memory_owners, get_output_nodes, is_dense
from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Call, Graph, Materialize, Node
from spotweld.kernel.regions import Kernel, Region, Write
from spotweld.kernel.terms import Buffer, Load, Term


def find_reuse(graph: Graph, steps: Sequence[Node | Kernel]) -> dict[Buffer, Buffer]:
    """Maps each result that can be computed in place to the buffer whose memory it reuses."""
    owners = find_memory_owners(graph)
    # The uses of each allocation, in order: None for a host step, or else the phase index, the
    # region, and the buffer through which the region accesses it.
    users: dict[Node | Buffer, list[tuple[int, Region, Buffer] | None]] = {}
    phases = 0
    for step in (*steps, *get_output_nodes(graph)):
        for phase in step.phases if isinstance(step, Kernel) else ():
            phases += 1
            for region, buffer in (
                (user, buffer) for user in phase for buffer in user.collect_buffers()
            ):
                for memory in owners[buffer.tensor] if buffer.tensor else (buffer,):
                    users.setdefault(memory, []).append((phases, region, buffer))
        for node in (step, *step.operands) if isinstance(step, Node) else ():
            for memory in owners.get(node, ()):
                users.setdefault(memory, []).append(None)
    last_used: dict[Region, list[Buffer]] = {}
    first_used: dict[Region, set[Buffer]] = {}
    for memory, uses in users.items():
        first, last = uses[0], uses[-1]
        if (
            first
            and _is_internal_allocation(memory, first[2])
            and _is_only_use_in_phase(first, uses[1:2])
        ):
            first_used.setdefault(first[1], set()).add(first[2])
        if (
            last
            and last is not first
            and _is_internal_allocation(memory, last[2])
            and _is_only_use_in_phase(last, uses[-2:-1])
        ):
            last_used.setdefault(last[1], []).append(last[2])
    # A GPU may read through a cache that does not see the same kernel's writes.
    on_host = (
        region
        for step in steps
        if isinstance(step, Kernel) and step.device == "cpu"
        for region in step.regions
    )
    return {
        new: old
        for region in on_host
        if region in last_used and region in first_used and not region.products
        for new, old in _match_reusable_buffers(region, first_used[region], last_used[region])
    }


def _is_internal_allocation(memory: Node | Buffer, buffer: Buffer) -> bool:
    """Returns whether `buffer` is all of `memory`, a dense allocation that no caller has seen."""
    if isinstance(memory, Buffer):
        return not memory.is_scratch
    is_new = isinstance(memory.op, Materialize) or (
        isinstance(memory.op, Call) and memory.op.is_new
    )
    return is_new and is_dense(memory) and buffer.tensor is memory


def _is_only_use_in_phase(
    use: tuple[int, Region, Buffer], others: Iterable[tuple[int, Region, Buffer] | None]
) -> bool:
    """Returns whether none of `others` is in the phase of `use`, and so concurrent with it."""
    return all(other is None or other[0] != use[0] for other in others)


def _match_reusable_buffers(
    region: Region, first_used: set[Buffer], last_used: list[Buffer]
) -> Iterable[tuple[Buffer, Buffer]]:
    """Pairs buffers in `first_used` with buffers in `last_used` that they can safely overwrite."""
    reads: dict[Buffer, list[tuple[int, Term]]] = {}
    writes: dict[Buffer, list[tuple[int, Write]]] = {}
    for sweep_index, sweep in enumerate(region.sweeps):
        for term in sweep.iterate_terms():
            if isinstance(term.op, Load):
                reads.setdefault(term.op.buffer, []).append((sweep_index, term))
        for write in sweep.writes:
            writes.setdefault(write.target.access.buffer, []).append((sweep_index, write))
    free = [buffer for buffer in last_used if buffer not in writes][:16]
    for new, ((sweep_index, write), *other_writes) in writes.items():
        loops = {*region.outer, *region.serial, *region.sweeps[sweep_index].axes}
        target = write.target
        if (
            other_writes
            or new not in first_used
            or new in reads
            or target.axes != loops
            or not get_constant_value(write.mask)
        ):
            continue
        for old in free:
            # Each element is then read, for the last time, by the iteration that overwrites it.
            same = target.access._replace(buffer=old)
            is_safe = all(
                read_index <= sweep_index and term.op == same and not term.operands
                for read_index, term in reads[old]
            )
            if is_safe and (old.dtype, old.elements) == (new.dtype, new.elements):
                free.remove(old)
                yield new, old
                break
