"""Describes a compiled graph in the user's terms."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from spotweld.codegen.target import Listing
from spotweld.fusion.plan import Plan
from spotweld.graph.nodes import Call, Map, Materialize, Node, Origin, Reduce, Store
from spotweld.index.expr import hint
from spotweld.kernel.printer import format_region
from spotweld.kernel.regions import Kernel, get_trip_count
from spotweld.pipeline import Compilation, get_target
from spotweld.report.contents import Contents, estimate_bytes_moved


@dataclass(eq=False)
class KernelEntry:
    """A generated kernel. The byte counts are estimates from shapes."""

    name: str
    # Its ops in program order, each with the ops whose results it uses without a load.
    uses: dict[Origin, list[Origin]] = field(repr=False)
    schedule: str
    bytes_moved: int
    bytes_saved: int
    kernel: Kernel = field(repr=False)
    after: list[Step] = field(default_factory=list, repr=False)
    # Set by Report.measure: the kernel's time, and that of a copy that moves as many bytes.
    seconds: float | None = None
    copy_seconds: float | None = None
    # Likewise, if it has matmuls: its FLOP rate as a fraction of the processor's peak.
    share_of_peak: float | None = None

    @property
    def flops(self) -> int:
        """The multiplications and additions of its matmuls. A float64 operation counts as two."""
        matmuls = [matmul for region in self.kernel.regions for matmul in region.products]
        return sum(
            hint(get_trip_count((*matmul.axes, *matmul.fold.over))) * matmul.dtype.bytes // 2
            for matmul in matmuls
        )

    @property
    def origins(self) -> list[Origin]:
        return list(self.uses)

    @property
    def ops(self) -> list[str]:
        return [get_short_name(origin) for origin in self.uses]

    @property
    def loops(self) -> str:
        """Pseudocode of the kernel IR."""
        return "\n\n".join(map(format_region, self.kernel.regions))

    @property
    def llvm(self) -> str:
        return self.listing.concatenate_routines().llvm

    @property
    def assembly(self) -> str:
        """The kernel's assembly, or PTX for a GPU."""
        return self.listing.concatenate_routines().assembly

    @cached_property
    def listing(self) -> Listing:
        return get_target(self.kernel.device).generate_listing(self.kernel)


@dataclass(eq=False)
class LibraryCall:
    """An op that falls back to PyTorch."""

    name: str
    reason: str
    origins: list[Origin]
    after: list[Step] = field(default_factory=list, repr=False)
    seconds: float | None = None  # Set by Report.measure. Control flow has none of its own.


Step = KernelEntry | LibraryCall


class RefusedFusion(NamedTuple):
    earlier: Origin
    later: Origin
    reason: str


@dataclass(eq=False)
class GraphEntry:
    steps: list[Step]
    refusals: list[RefusedFusion]
    promotions: list[Origin]
    kind: str = ""  # Once it has run: forward, backward, or nested in control flow.

    @property
    def kernels(self) -> list[KernelEntry]:
        return [step for step in self.steps if isinstance(step, KernelEntry)]

    @property
    def library_calls(self) -> list[LibraryCall]:
        return [step for step in self.steps if isinstance(step, LibraryCall)]


def describe(compilation: Compilation) -> GraphEntry:
    plan = compilation.plan
    # A tiny reduction has become several pointwise ops by now, all of one origin.
    promoted = [
        node.origin
        for node in plan.graph.nodes
        if isinstance(node.op, Map | Reduce) and node.op.name.startswith("quick_")
    ]
    steps = _build_steps(compilation)
    return GraphEntry(steps, _collect_refusals(plan, steps), list(dict.fromkeys(promoted)))


def _collect_refusals(plan: Plan, steps: list[Step]) -> list[RefusedFusion]:
    """Returns the first reject reason for each pair of ops that ended up in different kernels."""
    kernels = [step for step in steps if isinstance(step, KernelEntry)]
    kernel_of = {task.node: entry for entry in kernels for task in entry.kernel.tasks}
    refusals: dict[tuple[Origin, Origin], RefusedFusion] = {}
    for earlier, later, reason in plan.refused:
        if kernel_of.get(earlier) is not kernel_of.get(later):
            pair = earlier.origin, later.origin
            refusals.setdefault(pair, RefusedFusion(*pair, reason.value))
    return list(refusals.values())


def _build_steps(compilation: Compilation) -> list[Step]:
    plan = compilation.plan
    position = {node: index for index, node in enumerate(plan.graph.nodes)}
    kernels = [step for step in compilation.steps if isinstance(step, Kernel)]
    contents = {kernel: Contents(kernel, plan, position) for kernel in kernels}
    written = {n.operands[-1] for n in plan.graph.nodes if isinstance(n.op, Materialize | Store)}
    written.update(*(kernel_contents.sources for kernel_contents in contents.values()))
    steps: list[Step] = []
    writers: dict[Node, list[Step]] = {}
    for step in compilation.steps:
        sources = contents[step].sources if isinstance(step, Kernel) else step.operands
        after = list(dict.fromkeys(writer for node in sources for writer in writers.get(node, ())))
        if isinstance(step, Kernel):
            steps.append(_build_kernel_entry(step, contents[step], written, after))
            for node in contents[step].results:
                writers.setdefault(node, []).append(steps[-1])
        elif isinstance(step.op, Call) and step.op.is_library_call:
            steps.append(
                LibraryCall(get_short_name(step.origin), step.op.reason, [step.origin], after)
            )
            writers[step] = steps[-1:]
        else:
            writers[step] = after
    return steps


def _build_kernel_entry(
    kernel: Kernel, contents: Contents, written: set[Node], after: list[Step]
) -> KernelEntry:
    schedule = "; ".join(dict.fromkeys(get_target(kernel.device).describe_schedules(kernel)))
    saved = contents.estimate_bytes_saved(written)
    return KernelEntry(
        kernel.name,
        contents.get_op_uses(),
        schedule,
        estimate_bytes_moved(kernel),
        saved,
        kernel,
        after,
    )


def get_short_name(origin: Origin) -> str:
    """Drops the namespace aten and the overload, so that aten.add.Tensor is add."""
    return ".".join(origin.op.split(".")[:2]).removeprefix("aten.")


def format_location(origin: Origin) -> str:
    return f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""


def format_op_with_location(origin: Origin) -> str:
    return " at ".join(filter(None, (get_short_name(origin) or "a copy", format_location(origin))))
