"""Recompiles a call and runs it, forward and backward, on a deep copy of its state."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import sys
import time
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from spotweld import pipeline
from spotweld.binaries import CompiledFunction, CompiledModule
from spotweld.errors import CompilerError
from spotweld.frontend.backend import compile_graph_module
from spotweld.frontend.trace.objects import walk_references
from spotweld.frontend.trace.replica import DeepCopier, copy_tensors
from spotweld.graph.nodes import Call, CallKind, Node, Origin
from spotweld.report.entries import GraphEntry, KernelEntry, LibraryCall, RefusedFusion, describe
from spotweld.report.randomness import GeneratorCopies, IsolatedRngMode, restore_generators_on_exit
from spotweld.report.timing import time_call
from spotweld.runtime.prelude import as_function
from spotweld.runtime.program import Launcher, Program
from spotweld.torch_internals.autograd import is_in_backward
from spotweld.torch_internals.copies import is_known_to_dynamo, unwrap_compiled
from spotweld.torch_internals.dynamo import compile_in_isolation, isolate_dynamo_state
from spotweld.torch_internals.export import is_symbolic
from spotweld.torch_internals.patches import disable_rng_state_restore

_serial = itertools.count()


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class GraphBreak(NamedTuple):
    reason: str
    file: str
    line: int


@dataclass
class Recording:
    """What happened during one call."""

    runs: Counter[GraphEntry] = field(default_factory=Counter)
    launches: list[tuple[KernelEntry, float]] = field(default_factory=list)
    calls: list[tuple[LibraryCall, float]] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    obstacles: list[str] | None = None  # What prevents saving, for an exported program.
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def library_calls(self) -> list[LibraryCall]:
        """The fallback calls of each run, so those in a loop body appear once per iteration."""
        return [call for graph in self.runs.elements() for call in graph.library_calls]

    @property
    def refusals(self) -> list[RefusedFusion]:
        return [refusal for graph in self.runs for refusal in graph.refusals]

    @property
    def promotions(self) -> list[Origin]:
        return [origin for graph in self.runs for origin in graph.promotions]

    def get_kernel_indices(self) -> dict[KernelEntry, int]:
        """Maps each kernel to the index of its first launch."""
        indices: dict[KernelEntry, int] = {}
        for index, (kernel, _) in enumerate(self.launches):
            indices.setdefault(kernel, index)
        return indices


class _DynamoCopier(DeepCopier):
    """Dynamo knows some functions by identity, and has to treat their copies as it would them."""

    def _start(self, value: Any) -> Any:
        if torch.nn.parameter.is_lazy(value):
            raise ValueError("a lazy module has to be called once first, to make its parameters")
        if is_symbolic(value):  # As the graph of an exported program holds.
            return value
        if isinstance(value, types.FunctionType | type) and is_known_to_dynamo(value):
            return value
        if isinstance(value, types.FunctionType) and unwrap_compiled(value) is not value:
            return self._refer(unwrap_compiled(value))
        if isinstance(value, torch.jit.ScriptModule):  # Its tensors are held by native code.
            with torch.no_grad():
                return copy.deepcopy(value)
        return super()._start(value)

    @contextlib.contextmanager
    def register_modules(self) -> Iterator[None]:
        """Adds the copied namespaces to `sys.modules`, where Dynamo finds a function's globals."""
        modules = {f"replica_{next(_serial)}": module for module in self.namespaces.values()}
        for name, module in modules.items():
            module.__name__ = name
        sys.modules.update(modules)
        try:
            yield
        finally:
            # Dynamo retains these modules, so clear every name but those that it added.
            for namespace in [vars(sys.modules.pop(name)) for name in modules]:
                namespace.update({name: None for name in namespace if not name.startswith("__")})


class ObservedCall:
    """Recompiles and records one call. For timing, it runs each graph `repeats` times."""

    def __init__(self, call: Invocation, repeats: int = 1):
        self._call, self._repeats = call, repeats
        self._recording = Recording()
        self._non_compile_seconds = 0.0
        self._rng_mode = IsolatedRngMode(GeneratorCopies())

    def record(self) -> Recording:
        recording = self._recording
        copier = _DynamoCopier()
        call = copier.copy_value(self._call)
        preexisting = {id(value): value for value in walk_references([call], {})}
        with contextlib.ExitStack() as stack:
            stack.enter_context(copier.register_modules())
            stack.enter_context(restore_generators_on_exit())
            stack.enter_context(disable_rng_state_restore())
            stack.callback(pipeline.observer.reset, pipeline.observer.set(self._observe))
            # The backward pass compiles lazily, and another thread would not see the observer.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            breaks = stack.enter_context(isolate_dynamo_state())
            start = time.perf_counter()
            self._run(call, preexisting)
            elapsed = time.perf_counter() - start - self._non_compile_seconds
        recording.seconds["trace and lower"] = elapsed - sum(recording.seconds.values())
        for reason, file, line in dict.fromkeys(breaks):
            recording.breaks.append(GraphBreak(reason.partition("\n")[0], file, line))
        return recording

    def _run(self, call: Invocation, preexisting: dict[int, Any]) -> None:
        # Dynamo caches code per backend object, so a new object forces a recompile.
        backend = functools.partial(compile_graph_module)
        results = compile_in_isolation(call.function, backend)(*call.args, **call.kwargs)
        kinds = {graph.kind for graph in self._recording.runs}
        if not kinds or "backward" in kinds:
            return
        try:
            _differentiate(walk_references([results], preexisting))
        except CompilerError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            self._recording.notes.append(f"The backward pass could not run: {cause}")

    def _observe(self, compilation: pipeline.Compilation, program: Program) -> None:
        with self._pause_compile_timer():
            run = self._instrument_program(compilation)

        def run_repeatedly(arguments: list[Any]) -> list[Any]:
            with self._pause_compile_timer(), self._rng_mode:
                for _ in range(self._repeats - 1):
                    run(copy_tensors(arguments))
                return run(arguments)

        program.run = run_repeatedly

    def _instrument_program(
        self, compilation: pipeline.Compilation, is_nested: bool = False
    ) -> CompiledFunction:
        """Returns the program of `compilation`, recording each run, launch and fallback call."""
        for stage, seconds in compilation.seconds.items():
            self._recording.seconds[stage] += seconds
        graph, module = describe(compilation), compilation.compiled_module
        nested = {
            id(child.compiled_module): as_function(self._instrument_program(child, is_nested=True))
            for child in compilation.nested
        }
        constants = [nested.get(id(constant), constant) for constant in module.script.constants]
        self._time_calls(compilation, graph, constants)
        script = module.script._replace(constants=constants)
        by_device = defaultdict(list)
        for entry in graph.kernels:
            by_device[entry.kernel.device].append(entry)

        def wrap(_: CompiledModule, device: str, kernel_index: int, launch: Launcher) -> Launcher:
            def record_launch(*arguments: int) -> int | bytes:
                status, seconds = time_call(device, launch, *arguments)
                self._recording.launches.append((by_device[device][kernel_index], seconds))
                return status

            return record_launch

        program = Program(replace(module, script=script), wrap)

        def run(arguments: list[Any]) -> list[Any]:
            # A backward graph may be compiled with the forward one, so only a run tells them apart.
            direction = "backward" if is_in_backward() else "forward"
            graph.kind = graph.kind or ("nested" if is_nested else direction)
            self._recording.runs[graph] += 1
            return program.run(arguments)

        return run

    def _time_calls(
        self, compilation: pipeline.Compilation, graph: GraphEntry, constants: list[Any]
    ) -> None:
        """Wraps fallback targets in `constants` with timers. Each call has one, in step order."""
        entries, constant_indices = iter(graph.library_calls), iter(range(len(constants)))
        device = max(["cpu", *(node.device or "" for node in compilation.plan.graph.nodes)])

        def record_call(entry: LibraryCall, target: Any, /, *args: Any, **kwargs: Any) -> Any:
            result, seconds = time_call(device, lambda: target(*args, **kwargs))
            self._recording.calls.append((entry, seconds))
            return result

        for step in compilation.steps:
            if isinstance(step, Node) and isinstance(call := step.op, Call):
                constant_index = next(
                    index for index in constant_indices if constants[index] is call.target
                )
                entry = next(entries) if call.is_library_call else None
                if entry and call.kind is not CallKind.CONTROL_FLOW:
                    constants[constant_index] = functools.partial(record_call, entry, call.target)

    @contextlib.contextmanager
    def _pause_compile_timer(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._non_compile_seconds += time.perf_counter() - start


def _differentiate(results: Iterable[Any]) -> None:
    roots = [result for result in results if isinstance(result, torch.Tensor) and result.grad_fn]
    nodes: list[Any] = list(dict.fromkeys(root.grad_fn for root in roots))
    seen = {*nodes, None}
    for node in nodes:
        for next_node, _ in node.next_functions:
            nodes += [] if next_node in seen else [next_node]
            seen.add(next_node)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    if leaves:
        seeds = [torch.ones_like(root) for root in roots]
        # A tensor that could not be copied may have a history that its owner still needs.
        torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)
