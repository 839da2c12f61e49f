"""Joins consecutive CPU kernels into runs, each of which becomes one native call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from spotweld.codegen.target import CompiledKernel
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Bind, Call, Node
from spotweld.index.expr import get_upper_bound, hint
from spotweld.program.liveness import Liveness, get_byte_size
from spotweld.program.steps import Tensor

# The launcher keeps a run's arguments, and a few words for each phase, on the stack.
_MAX_KERNELS, _MAX_ARGUMENTS = 2048, 16384
# A run may raise the program's peak by this many bytes.
_NEGLIGIBLE_BYTES = 256 << 10
# A dynamic size is planned for as this multiple of its example value.
_GROWTH = 64


def find_runs(
    actions: Sequence[Node | CompiledKernel], liveness: Liveness, frees_inputs: bool
) -> list[list[int]]:
    """Returns, for each launch, the indices of its kernels in `actions`.

    A tensor from before a run cannot be freed until the run ends, so a run ends early where such
    dead tensors would raise peak memory. With `frees_inputs`, as in a backward pass, the true peak
    is unknown, so more than `_NEGLIGIBLE_BYTES` of dead tensors ends a run.
    """
    sizes = {
        owner: _estimate_bytes(owner)
        for owner in liveness.last
        if frees_inputs or liveness.first[owner] >= 0
    }
    live = _compute_live_bytes(sizes, liveness, len(actions))
    peak = max(live)
    last_used_at: dict[int, list[Tensor]] = {}
    for owner in sizes:
        last_used_at.setdefault(liveness.last[owner], []).append(owner)
    runs: list[list[int]] = []
    is_open, dead_bytes, argument_count = False, 0, 0
    for time, action in enumerate(actions):
        if isinstance(action, Node):
            is_open &= not isinstance(action.op, Call | Bind)
            continue
        spare_bytes = _NEGLIGIBLE_BYTES + (0 if frees_inputs else peak - live[time])
        is_open = is_open and bool(action.phases) and dead_bytes <= spare_bytes
        if not is_open or len(runs[-1]) == _MAX_KERNELS or argument_count > _MAX_ARGUMENTS:
            runs.append([])
            dead_bytes = argument_count = 0
        runs[-1].append(time)
        older = (
            owner for owner in last_used_at.get(time, ()) if liveness.first[owner] < runs[-1][0]
        )
        dead_bytes += sum(sizes[owner] for owner in older)
        is_open, argument_count = bool(action.phases), argument_count + len(action.arguments)
    return runs


def _estimate_bytes(owner: Tensor) -> int:
    size = 0 if owner.dtype is opaque else get_byte_size(owner)
    return int(min(_GROWTH * hint(size), get_upper_bound(size)))


def _compute_live_bytes(sizes: dict[Tensor, int], liveness: Liveness, length: int) -> list[int]:
    """Returns the live bytes at each time, if every tensor were freed right after its last use."""
    changes = [0] * (length + 2)
    for owner, size in sizes.items():
        changes[max(liveness.first[owner], 0)] += size
        changes[liveness.last[owner] + 1] -= size
    return list(itertools.accumulate(changes))
