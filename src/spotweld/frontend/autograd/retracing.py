"""Traces and compiles one derivative of a graph, on first use.

A derivative of any order is a function of the graph's inputs and of the incoming gradients of each
order. It is traced from Dynamo's graph, so that its formulas are eager's. The inputs may have been
freed by then, so it is rewritten to read what the forward pass saved, including random values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spotweld.frontend.autograd.formulas import (
    is_grad_mode_dependent,
    skip_svd_phase_check,
    use_eager_formulas,
)
from spotweld.frontend.autograd.listing import SerializedGraph
from spotweld.frontend.autograd.numbering import ForwardInterpreter
from spotweld.frontend.autograd.partition import decompose_log_softmaxes
from spotweld.frontend.autograd.rereading import reuse_saved_tensors
from spotweld.frontend.autograd.rerunning import DynamoInterpreter
from spotweld.frontend.autograd.signatures import (
    Layout,
    Signature,
    generalize_signature,
    resolve_size,
)
from spotweld.frontend.capture.corrections import keep_float32_statistics
from spotweld.frontend.capture.decompositions import get_decomposition_table, use_eager_semantics
from spotweld.torch_internals.ahead_of_time import (
    TrainingConvention,
    trace_ops,
    wrap_with_functionalization,
)
from spotweld.torch_internals.autograd import needs_eager_ops
from spotweld.torch_internals.dispatch import ForwardModes, disable_autocast
from spotweld.torch_internals.dynamo import compile_lock, disable_tracing
from spotweld.torch_internals.export import SymbolicSizes
from spotweld.torch_internals.settings import disable_subnormal_flushing
from spotweld.torch_internals.tensors import detect_fake_mode

Computation = Callable[..., Sequence[Any]]
Run = Callable[[list[Any]], Sequence[Any]]

_MAX_CACHED_DERIVATIVES = 64


class DynamoGraph(NamedTuple):
    module: fx.GraphModule
    floats: list[int]  # The indices of its float inputs.
    modes: ForwardModes  # The modes that it was traced under.
    compile: Callable[[fx.GraphModule], Run]  # For a graph of ATen ops, with the user's options.


class _Traced(NamedTuple):
    """A traced derivative. `module` and `program` take the sizes, saved tensors and gradients."""

    module: fx.GraphModule
    program: Run
    accepts: Callable[[Sequence[int]], bool]

    def run(
        self, sizes: Sequence[int], saved: Sequence[Tensor], *gradients: Tensor
    ) -> Sequence[Any]:
        arguments = [*sizes, *saved, *gradients]
        with disable_autocast():
            return (
                self.module(*arguments) if needs_eager_ops(gradients) else self.program(arguments)
            )


class Retracer:
    def __init__(
        self,
        source: DynamoGraph,
        forward: SerializedGraph,
        convention: TrainingConvention,
        declared: Mapping[int, Layout],
    ):
        self._source, self._forward, self._convention = source, forward, convention
        self._declared = declared
        self._variants = functools.lru_cache(_MAX_CACHED_DERIVATIVES)(
            lambda signature: list[_Traced]()
        )
        # Returns a function of the list of saved tensors and of the gradients, or the exception.
        self.get_derivative = functools.lru_cache(_MAX_CACHED_DERIVATIVES)(
            disable_tracing(self._find)
        )

    @functools.cached_property
    def depends_on_grad_mode(self) -> bool:
        return is_grad_mode_dependent(self._forward.module.graph)

    def _find(self, signature: Signature) -> Computation | Exception:
        general, sizes = generalize_signature(signature, self._declared)
        variants = self._variants(general)
        variant = next((candidate for candidate in variants if candidate.accepts(sizes)), None)
        if variant is None:
            try:
                variants.append(variant := self._compile(general, sizes))
            except Exception as error:
                return error
        return functools.partial(variant.run, sizes)

    def _compile(self, signature: Signature, examples: Sequence[int]) -> _Traced:
        symbolic = SymbolicSizes()
        sizes = [symbolic.add(example, 2, None) for example in examples]
        fake_mode = symbolic.fake_mode if sizes else detect_fake_mode([])
        with compile_lock(), disable_subnormal_flushing():
            with (
                use_eager_semantics(),
                use_eager_formulas(),
                skip_svd_phase_check(),
                keep_float32_statistics(),
                fake_mode,
            ):
                module = self._trace(signature, sizes)
            program = self._source.compile(module)
        return _Traced(module, disable_tracing(program), symbolic.build_guard_check(sizes))

    def _trace(self, signature: Signature, sizes: Sequence[torch.SymInt]) -> fx.GraphModule:
        layouts, count = signature.inputs + signature.gradients, len(signature.inputs)
        function: Computation = self._compute_results
        for seeded in signature.seeded[:-1]:
            function = _create_gradient_function(function, seeded)
        function = _create_gradient_function(
            function, signature.seeded[-1], signature.needs_grad, signature.create_graph
        )

        def compute_derivative(*arguments: Any) -> Sequence[Any]:
            for argument, layout in zip(arguments, layouts, strict=True):
                if isinstance(layout, Layout):
                    argument.requires_grad_(layout.requires_grad)
            with torch.enable_grad():
                return function(*arguments)

        def compute_saved_tensors(*inputs: Any) -> Sequence[Any]:
            values = ForwardInterpreter(self._forward.module).run(*inputs)
            return values[self._convention.results : self._convention.tensors]  # type: ignore[no-any-return]

        fakes = [
            layout.make(sizes) if isinstance(layout, Layout) else resolve_size(layout, sizes)
            for layout in layouts
        ]
        module = trace_ops(
            wrap_with_functionalization(compute_derivative), fakes, get_decomposition_table()
        )
        decompose_log_softmaxes(module.graph)
        return reuse_saved_tensors(
            module, trace_ops(compute_saved_tensors, fakes[:count], {}), count, sizes
        )

    def _compute_results(self, *inputs: Any) -> list[Any]:
        """Return the results of the compiled autograd function for `inputs`."""
        convention = self._convention
        arguments = [x.clone() if n in convention.mutated else x for n, x in enumerate(inputs)]
        with self._source.modes.restore_modes():
            results = DynamoInterpreter(self._source.module).run(*arguments)
        return convention.add_extra_results(arguments, results)


def _create_gradient_function(
    function: Computation,
    seeded: Sequence[int],
    needs_grad: Sequence[bool] = (),
    create_graph: bool = True,
) -> Computation:
    """Return a function that computes the gradients of the arguments of `function`.

    It takes those arguments, and then the gradients of the results at the `seeded` indices. Only
    the last order passes `needs_grad`, and only it may disable `create_graph`.
    """

    def compute_gradients(*arguments: Any) -> list[Any]:
        primals, seeds = arguments[: -len(seeded)], arguments[-len(seeded) :]
        results, grads_by_index = function(*primals), dict[int, Any]()
        pairs = [(results[index], seed) for index, seed in zip(seeded, seeds, strict=True)]
        pairs = [pair for pair in pairs if is_tracked(pair[0])]
        leaves = {
            n: primal
            for n, primal in enumerate(primals)
            if is_tracked(primal) and (not needs_grad or needs_grad[n])
        }
        if pairs and leaves:
            roots, seeds = zip(*pairs, strict=True)
            grads = torch.autograd.grad(
                roots, [*leaves.values()], seeds, create_graph=create_graph, allow_unused=True
            )
            grads_by_index = dict(zip(leaves, grads, strict=True))
        return list(map(grads_by_index.get, range(len(primals))))

    return compute_gradients


def is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
