"""The option `verify`: checks each call of a compiled graph, and finds the first wrong kernel."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from spotweld import pipeline
from spotweld.binaries import CompiledFunction
from spotweld.errors import MismatchError
from spotweld.frontend.importer import library
from spotweld.frontend.trace.replica import copy_tensors
from spotweld.graph.nodes import Graph, Origin
from spotweld.report.entries import KernelEntry, Step, describe, format_op_with_location
from spotweld.report.randomness import GeneratorCopies, IsolatedRngMode, restore_generators_on_exit
from spotweld.report.reference import (
    Float64Interpreter,
    describe_mismatch,
    get_tolerance,
    is_defined,
)
from spotweld.report.repro import write_repro_if_enabled
from spotweld.runtime.program import Program

Importer = Callable[[fx.GraphModule], Graph]


def wrap_with_verification(
    run: CompiledFunction, module: fx.GraphModule, importer: Importer
) -> CompiledFunction:
    """Wraps `run`, compiled from the ATen graph `module`, with a check before each call."""

    def run_checked(arguments: list[Any]) -> Any:
        for _, mismatch in _find_mismatches(run, module, arguments):
            diagnosis = _MismatchSearch(module, importer, arguments).describe_first_mismatch()
            raise MismatchError(
                f"A compiled graph disagrees with PyTorch's own ops in {mismatch}. {diagnosis} "
                + write_repro_if_enabled(module, arguments)
            )
        return run(arguments)

    return run_checked


def _get_results(module: fx.GraphModule) -> list[Any]:
    results = module.graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else [results]


def _find_mismatches(
    run: CompiledFunction, module: fx.GraphModule, arguments: list[Any]
) -> Iterator[tuple[Any, str]]:
    """Yields each result or input that differs, with a description. `arguments` stay unchanged."""
    mutates = any(library.is_mutating(node.target) for node in module.graph.nodes)
    generators = GeneratorCopies()

    def run_isolated(function: CompiledFunction) -> list[Any]:
        run_arguments = copy_tensors(arguments) if mutates else arguments
        with restore_generators_on_exit(), IsolatedRngMode(generators), torch.no_grad():
            return list(function(run_arguments))

    def collect_outputs(function: CompiledFunction) -> list[Any]:
        return run_isolated(lambda args: [*function(list(args)), *(args if mutates else ())])

    def run_in_float64(args: list[Any]) -> list[Any]:
        interpreter = Float64Interpreter(module, garbage_collect_values=not mutates)
        return [*interpreter.run(*args), *(interpreter.env[node] for node in inputs)]

    results = _get_results(module)
    inputs = module.graph.find_nodes(op="placeholder") if mutates else []
    expected_values, actual_values = (
        collect_outputs(lambda args: module(*args)),
        collect_outputs(run),
    )
    exact, tolerance = functools.cache(lambda: run_isolated(run_in_float64)), get_tolerance(module)
    for index, (node, actual, expected) in enumerate(
        zip(results + inputs, actual_values, expected_values, strict=True)
    ):
        get_exact = functools.partial(lambda n: exact()[n], index)
        if is_defined(node) and (
            mismatch := describe_mismatch(actual, expected, get_exact, tolerance)
        ):
            subject = f"result {index}" if index < len(results) else "an input that it modifies"
            yield node, f"{subject}: {mismatch}"


class _MismatchSearch:
    """Compiles the graph again with more of its values as results, to see which is wrong first."""

    def __init__(self, module: fx.GraphModule, importer: Importer, arguments: list[Any]):
        self._module, self._importer, self._arguments = module, importer, arguments

    def describe_first_mismatch(self) -> str:
        graph = describe(pipeline.run_stages(self._importer(self._module)))
        # An op is complete in the last step that has a part of it.
        last = {origin: step for step in graph.steps for origin in step.origins}
        # These values are stored anyway, so returning them does not change kernel boundaries.
        output_origins = [
            origin
            for step in graph.steps
            for origin in _get_output_origins(step)
            if last.get(origin) is step
        ]
        first_mismatch = self._find_first_mismatch(output_origins)
        if first_mismatch is None:
            return "Compiled afresh with its kernels' results exposed, it agrees."
        step = last[first_mismatch]
        if not isinstance(step, KernelEntry):
            call = format_op_with_location(first_mismatch)
            return f"The first step that disagrees is the library call {call}."
        location = f"kernel {graph.kernels.index(step)} of this graph ({step.name})"
        return (
            f"The first kernel that disagrees is {location}, "
            "starting with "
            f"{format_op_with_location(self._find_first_mismatch(step.origins) or first_mismatch)}."
        )

    def _find_first_mismatch(self, origins: Sequence[Origin]) -> Origin | None:
        graph = copy.deepcopy(self._module.graph)
        nodes = {node.name: node for node in graph.nodes}
        probes = {
            value: origin for origin in origins for value in _get_value_nodes(nodes[origin.name])
        }
        module = fx.GraphModule(self._module, graph)
        graph.output_node().args = ([*probes, *_get_results(module)],)
        module.recompile()
        run = Program(pipeline.run_stages(self._importer(module)).compiled_module).run
        mismatched = (node for node, _ in _find_mismatches(run, module, self._arguments))
        return next((probes[node] for node in mismatched if node in probes), None)


def _get_output_origins(step: Step) -> list[Origin]:
    if not isinstance(step, KernelEntry):
        return step.origins
    results = {task.node.origin for task in step.kernel.tasks}
    return [origin for origin in step.origins if origin in results]


def _get_value_nodes(node: fx.Node) -> list[fx.Node]:
    if isinstance(node.meta.get("val"), list | tuple):
        return [user for user in node.users if user.target is operator.getitem]
    return [node]
