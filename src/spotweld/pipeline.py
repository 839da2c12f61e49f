"""The compiler's stages, in order."""

from __future__ import annotations

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from spotweld.binaries import Code, CompiledModule, HostCode
from spotweld.codegen.cpu.generate import HostTarget
from spotweld.codegen.machine import Machine, get_host_machine
from spotweld.codegen.target import CompiledKernel, Target
from spotweld.errors import GraphTooLargeError
from spotweld.fusion.plan import Plan, plan_fusion
from spotweld.graph.analysis import find_nested_graphs
from spotweld.graph.dtypes import DType
from spotweld.graph.nodes import Failure, Graph, Node, Product
from spotweld.graph.printer import format_graph
from spotweld.graph.verifier import verify
from spotweld.index import algebra
from spotweld.kernel.building import build_kernels
from spotweld.kernel.regions import Kernel
from spotweld.kernel.reuse import find_reuse
from spotweld.passes.compose_scatters import compose_scatters
from spotweld.passes.dead_code import remove_dead_code
from spotweld.passes.elide_copies import elide_copies
from spotweld.passes.hoist_copies import hoist_copies
from spotweld.passes.narrow_products import narrow_products
from spotweld.passes.nest_concats import nest_concats
from spotweld.passes.place_scatters import place_scatters
from spotweld.passes.promote_nan_checks import promote_nan_checks
from spotweld.passes.select_concats import select_concats
from spotweld.passes.share_copies import share_copies
from spotweld.passes.simplify_views import simplify_views
from spotweld.passes.sink_concats import sink_concats
from spotweld.passes.unroll_reductions import unroll_reductions
from spotweld.program.building import build_steps
from spotweld.program.python import write_python
from spotweld.program.saved.driver import Convention, build_driver_module
from spotweld.program.steps import Step
from spotweld.runtime.program import Program

MAX_NODES = 1_000_000

logger = logging.getLogger("spotweld")

# Two threads interning one expression at once could each get an object of their own.
_compile_lock = threading.RLock()

PASSES = (
    hoist_copies,
    compose_scatters,
    place_scatters,
    narrow_products,
    sink_concats,
    # After every algebraic rewrite, since folding could remove the NaN that it relies on.
    promote_nan_checks,
    unroll_reductions,
    select_concats,
    share_copies,
    elide_copies,
    simplify_views,
    # Last, since any other pass would flatten the concats again.
    nest_concats,
)


def simplify(graph: Graph) -> Graph:
    if len(graph.nodes) > MAX_NODES:
        raise GraphTooLargeError(
            f"the graph has {len(graph.nodes):,} nodes, and Spotweld takes at most {MAX_NODES:,}. "
            "Compile the body of a long loop rather than the loop, or use torch.while_loop."
        )
    verify(graph)
    graph = remove_dead_code(graph)
    for rewrite in PASSES:
        rewritten = rewrite(graph)
        graph = graph if rewritten is graph else remove_dead_code(rewritten)
    return graph


@dataclass
class Compilation:
    """The output of each stage for one graph, and the duration of each stage."""

    plan: Plan
    steps: list[Node | Kernel]
    program: list[Step]
    nested: list[Compilation]
    compiled_module: CompiledModule
    seconds: dict[str, float]


# Called for each compiled graph, for reports.
observer: ContextVar[Callable[[Compilation, Program], None] | None] = ContextVar(
    "observer", default=None
)


def plan_graph(graph: Graph) -> Plan:
    with hold_compile_lock():
        return plan_fusion(simplify(graph))


def compile_graph(graph: Graph, frees_inputs: bool = False) -> Program:
    """Compiles `graph`. `frees_inputs` means no caller keeps the arguments, as in a backward."""
    compilation = run_stages(graph, frees_inputs)
    _log_compilation(compilation)
    program = Program(compilation.compiled_module)
    if observe := observer.get():
        observe(compilation, program)
    return program


def run_stages(graph: Graph, frees_inputs: bool = False) -> Compilation:
    seconds: dict[str, float] = {}
    with _time_stage(seconds, "simplify and plan"):
        plan = plan_graph(graph)
    with _time_stage(seconds, "build kernels"), hold_compile_lock():
        steps = build_kernels(plan, lambda device: get_target(device).granularity)
    with _time_stage(seconds, "generate code"), hold_compile_lock():
        kernels = [step for step in steps if isinstance(step, Kernel)]
        code, compiled = _generate_code(kernels)
        program = _build_program(plan, steps, compiled, frees_inputs)
        script = write_python(program)
    nested = {
        constant: run_stages(constant)
        for constant in script.constants
        if isinstance(constant, Graph)
    }
    script.constants[:] = [
        nested[constant].compiled_module if isinstance(constant, Graph) else constant
        for constant in script.constants
    ]
    names = {
        device: [kernel.name for kernel in kernels if kernel.device == device] for device in code
    }
    compiled_module = CompiledModule(script, code, names)
    return Compilation(plan, steps, program, list(nested.values()), compiled_module, seconds)


class SavedCode(NamedTuple):
    objects: list[bytes]
    failures: list[Failure]


class SavedCompiler:
    """Compiles the graphs of `convention` and their subgraphs to native code for any processor."""

    def __init__(self, convention: Convention):
        self._convention, outer_graphs = convention, [entry.graph for entry in convention.entries]
        graphs = (graph for outer in outer_graphs for graph in (outer, *find_nested_graphs(outer)))
        self._plans = {graph: plan_graph(graph) for graph in graphs}
        granularity = HostTarget(get_host_machine()).granularity
        with hold_compile_lock():
            plans = self._plans.items()
            self._steps = {
                graph: build_kernels(plan, lambda _: granularity) for graph, plan in plans
            }

    @property
    def product_dtypes(self) -> set[DType]:
        nodes = (node for plan in self._plans.values() for node in plan.graph.nodes)
        return {node.operands[0].dtype for node in nodes if isinstance(node.op, Product)}

    def compile(self, machine: Machine) -> SavedCode:
        kernels = [
            step for steps in self._steps.values() for step in steps if isinstance(step, Kernel)
        ]
        with hold_compile_lock():
            code, generated = HostTarget(machine).generate(kernels)
            compiled = dict(zip(kernels, generated, strict=True))
            programs = {
                graph: _build_program(plan, self._steps[graph], compiled, frees_inputs=False)
                for graph, plan in self._plans.items()
            }
            assert isinstance(code, HostCode)
            failures = [Failure(*failure) for failure in code.failures]
            driver = build_driver_module(programs, self._convention, machine, failures)
            objects = [machine.compile_to_object(str(driver)), code.object_code, *code.linked]
        return SavedCode(objects, failures)


def _build_program(
    plan: Plan,
    steps: list[Node | Kernel],
    compiled: dict[Kernel, CompiledKernel],
    frees_inputs: bool,
) -> list[Step]:
    actions = [compiled[step] if isinstance(step, Kernel) else step for step in steps]
    return build_steps(plan.graph, actions, find_reuse(plan.graph, steps), frees_inputs)


def get_target(device: str) -> Target:
    if not device.startswith("cuda"):
        return HostTarget(get_host_machine())
    # What CUDA needs is imported only once a CUDA tensor is seen.
    from spotweld.codegen.cuda.device import Device
    from spotweld.codegen.cuda.generate import CudaTarget
    from spotweld.runtime.cuda_driver import get_context

    gpu = get_context(device)
    return CudaTarget(Device(gpu.capability, gpu.multiprocessors, gpu.threads_per_multiprocessor))


def _log_compilation(compilation: Compilation) -> None:
    kernel_count = sum(map(len, compilation.compiled_module.names.values()))
    logger.info(
        "compiled %d kernels in %.0f ms", kernel_count, 1e3 * sum(compilation.seconds.values())
    )
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("graph:\n%s", format_graph(compilation.plan.graph))
        logger.debug("program:\n%s", compilation.compiled_module.script.source)


def _generate_code(kernels: list[Kernel]) -> tuple[dict[str, Code], dict[Kernel, CompiledKernel]]:
    code, compiled = {}, dict[Kernel, CompiledKernel]()
    for device in dict.fromkeys(kernel.device for kernel in kernels):
        device_kernels = [kernel for kernel in kernels if kernel.device == device]
        code[device], generated = get_target(device).generate(device_kernels)
        compiled.update(zip(device_kernels, generated, strict=True))
    return code, compiled


@contextmanager
def hold_compile_lock() -> Iterator[None]:
    """Holds the global compile lock and disables `gc`. Clears the index caches on exit.

    Repeated full collections would make compile time quadratic in the node count.
    """
    with _compile_lock:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            algebra.clear_caches()
            if was_collecting:
                gc.enable()


@contextmanager
def _time_stage(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start
