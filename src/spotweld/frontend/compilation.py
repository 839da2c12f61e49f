"""Compiles a graph of PyTorch calls to programs, using AOTAutograd only where necessary."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from spotweld import hooks, pipeline
from spotweld.errors import FallbackWarning, GraphTooLargeError
from spotweld.frontend.autograd.formulas import use_eager_formulas
from spotweld.frontend.autograd.function import (
    can_run_directly,
    is_supported_value,
    override_aot_function,
)
from spotweld.frontend.autograd.partition import partition
from spotweld.frontend.autograd.retracing import DynamoGraph
from spotweld.frontend.autograd.training import Training, prepare_training
from spotweld.frontend.capture.corrections import (
    correct_floor_divisions,
    keep_float32_statistics,
    rebase_views,
    reflect_comparisons,
)
from spotweld.frontend.capture.decompositions import get_decomposition_table, use_eager_semantics
from spotweld.frontend.capture.recorder import is_ordinary, record_functional_graph
from spotweld.frontend.diagnostics import warn_of_graph_fallback
from spotweld.frontend.importer import library
from spotweld.frontend.importer.importing import import_graph
from spotweld.frontend.options import Options
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Call, CallKind, Graph, Store
from spotweld.runtime.cuda_graphs import ReplayRules, compute_replay_rules, wrap_with_replay
from spotweld.runtime.program import Program
from spotweld.torch_internals.ahead_of_time import (
    AheadOfTimeEntry,
    compile_ahead_of_time,
    create_output_code,
    has_mutation_after_graph,
    infer_training_convention,
    needs_no_wrappers,
)
from spotweld.torch_internals.dispatch import ForwardModes
from spotweld.torch_internals.dynamo import disable_tracing
from spotweld.torch_internals.patches import (
    disable_backward_autocast,
    disable_inductor_assumptions,
    disable_unused_checkpoints,
    patch_scalar_specialization,
)
from spotweld.torch_internals.settings import disable_subnormal_flushing

# FallbackWarning is listed because a warning filter may turn it into an error.
NEVER_CAUGHT: tuple[type[Exception], ...] = (GraphTooLargeError, FallbackWarning)


@dataclass
class Compiled:
    """Either a `program` that is called directly, or AOTAutograd's `wrappers` around one."""

    program: Any = None
    overwritten: tuple[int, ...] = ()  # The indices of the inputs that the program stores into.
    wrappers: Any = None
    training: Training | None = None
    # Whether an input has a mutation that the program's overlap check does not cover.
    mutates_unchecked: bool = False

    def to_storable(self, entry: AheadOfTimeEntry) -> Compiled:
        """Return a copy with AOTAutograd's cache `entry` in place of the unpicklable wrappers."""
        return replace(self, wrappers=self.wrappers and entry)

    def restore_wrappers(self, source: DynamoGraph) -> Compiled:
        """Return a copy with the wrappers loaded from the cache entry. Inverse of `to_storable`."""
        if not self.wrappers:
            return self
        with override_aot_function(lambda: self.training, source):
            return replace(self, wrappers=self.wrappers.load())


def create_dynamo_graph(module: fx.GraphModule, floats: list[int], options: Options) -> DynamoGraph:
    return DynamoGraph(module, floats, ForwardModes(), lambda ops: compile_ops(ops, options)[0].run)


class _CudaGraphProgram:
    def __init__(self, program: Program, rules: ReplayRules):
        self._parts, self.run = (program, rules), wrap_with_replay(program.run, rules)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CudaGraphProgram, self._parts


class GraphCompiler:
    def __init__(self, source: DynamoGraph, examples: Sequence[Any], options: Options):
        self._source, self._module = source, source.module
        self._examples, self._options, self._compiled = examples, options, Compiled()
        # False after any failure. A failure is not cached, so that its warning is repeated.
        self.is_cacheable = True

    def run(self, autograd_context: contextlib.AbstractContextManager[Any]) -> Compiled:
        correct_floor_divisions(self._module)
        reflect_comparisons(self._module)
        with (
            disable_subnormal_flushing(),
            use_eager_semantics(),
            use_eager_formulas(),
            pipeline.hold_compile_lock(),
        ):
            functional = record_functional_graph(self._module, self._examples)
            if functional is not None:
                self._compiled.program = self._compile_forward(functional)
            else:
                with autograd_context:
                    self._compile_with_aot_autograd()
        return self._compiled

    def _compile_with_aot_autograd(self) -> None:
        with (
            disable_inductor_assumptions(),
            disable_backward_autocast(),
            disable_unused_checkpoints(self._module),
            keep_float32_statistics(),
            patch_scalar_specialization(self._module),
            override_aot_function(lambda: self._compiled.training, self._source),
        ):
            wrappers = compile_ahead_of_time(
                self._module,
                self._examples,
                fw_compiler=lambda module, _: self._compile_aot_forward(module, is_training=True),
                inference_compiler=lambda module, _: self._compile_aot_forward(module),
                bw_compiler=disable_tracing(lambda module, _: self._compile_backward(module)),
                partition_fn=self._partition,
                decompositions=get_decomposition_table(),
                keep_inference_input_mutations=True,
            )
        self._compiled.wrappers = None if self._compiled.program else wrappers

    def _partition(self, *args: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, self._backward_graph = partition(*args, **settings)
        return forward, self._backward_graph

    def _compile_aot_forward(
        self, module: fx.GraphModule, is_training: bool = False
    ) -> Callable[..., Any]:
        rebase_views(module.graph)
        program = self._compile_forward(module)
        self._compiled.mutates_unchecked |= has_mutation_after_graph()
        if is_training:
            self._compiled.training = self._prepare_training(module)
        if self._may_skip_wrappers(module, is_training):
            self._compiled.program = program
        return create_output_code(program)

    def _prepare_training(self, forward: fx.GraphModule) -> Training | None:
        """Return the training data, or None if only AOTAutograd can call the backward graph."""
        if not all(map(is_supported_value, self._get_inputs_and_results())):
            return None
        convention = infer_training_convention(forward, self._backward_graph)
        examples = self._examples if self._has_original_inputs(forward) else None
        return convention and prepare_training(forward, self._backward_graph, convention, examples)

    def _get_inputs_and_results(self) -> list[Any]:
        results = self._module.graph.output_node().all_input_nodes
        return [*self._examples, *(node.meta.get("example_value") for node in results)]

    def _may_skip_wrappers(self, module: fx.GraphModule, is_training: bool) -> bool:
        tensors = [x for x in self._get_inputs_and_results() if not isinstance(x, torch.SymInt)]
        if not (all(map(is_ordinary, tensors)) and self._has_original_inputs(module)):
            return False
        is_tracked = self._source.modes.grad and any(tensor.requires_grad for tensor in tensors)
        if is_tracked != is_training or not needs_no_wrappers(self._module):
            return False
        return not is_training or can_run_directly(self._compiled.training)

    def _has_original_inputs(self, module: fx.GraphModule) -> bool:
        """Return whether `module` takes the same inputs as Dynamo's graph.

        AOTAutograd merges overlapping inputs into one, with their offsets fixed.
        """
        inputs = module.graph.find_nodes(op="placeholder")
        is_merged = any("SyntheticBase" in type(node.meta.get("desc")).__name__ for node in inputs)
        return len(inputs) == len(self._examples) and not is_merged

    def _compile_forward(self, module: fx.GraphModule) -> Any:
        program, graph = self._compile(module, guarded=True)
        inputs = module.graph.find_nodes(op="placeholder")
        mutations = library.find_stores(module.graph)
        targets = {node.all_input_nodes[0] for node in mutations}
        self._compiled.overwritten = tuple(
            index for index, node in enumerate(inputs) if node in targets
        )
        is_checked = not mutations or (
            self._has_original_inputs(module) and _has_overlap_check(graph, inputs, len(mutations))
        )
        self._compiled.mutates_unchecked = not is_checked
        return program

    def _compile_backward(self, module: fx.GraphModule) -> Callable[..., Any]:
        # No guard covers saved tensors, and a hook may return them in another layout.
        program, graph = self._compile(module, guarded=False)
        if training := self._compiled.training:
            self._compiled.training = training.attach_program(program, graph)
        return disable_tracing(create_output_code(program))

    def _compile(self, module: fx.GraphModule, guarded: bool) -> tuple[Any, Graph | None]:
        program, graph = compile_ops(module, self._options, guarded, frees_inputs=not guarded)
        calls = (node.op for node in (graph.nodes if graph else ()) if isinstance(node.op, Call))
        self.is_cacheable &= bool(graph) and not any(call.kind is CallKind.FAILED for call in calls)
        return program, graph


def compile_ops(
    module: fx.GraphModule, options: Options, guarded: bool = False, frees_inputs: bool = False
) -> tuple[Any, Graph | None]:
    """Return an object whose `run` takes an argument list, and the graph if `module` compiled."""
    importer = functools.partial(import_graph, guarded=guarded, library_ops=options.library_ops)
    try:
        with pipeline.hold_compile_lock():
            graph = importer(module)
            program = pipeline.compile_graph(graph, frees_inputs=frees_inputs)
    except NEVER_CAUGHT:
        raise
    except Exception as error:
        warn_of_graph_fallback(module, error)
        return types.SimpleNamespace(run=lambda args: module(*args)), None
    if options.verify:
        return types.SimpleNamespace(run=hooks.verified(program.run, module, importer)), graph
    return _CudaGraphProgram(
        program, compute_replay_rules(graph)
    ) if options.replays else program, graph


def _has_overlap_check(graph: Graph | None, inputs: Sequence[fx.Node], mutation_count: int) -> bool:
    """Return whether the program of `graph` checks all `mutation_count` mutations for overlap.

    A program checks its stores only against the inputs that kernels can read.
    """
    if graph is None or sum(isinstance(node.op, Store) for node in graph.nodes) < mutation_count:
        return False
    pairs = zip(graph.inputs, (placeholder.meta.get("val") for placeholder in inputs), strict=True)
    return not any(
        node.dtype is opaque and isinstance(example, torch.Tensor) for node, example in pairs
    )
