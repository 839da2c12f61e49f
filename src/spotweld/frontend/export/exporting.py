"""`spotweld.export`."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from spotweld.errors import ExportError
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.frontend.export.declared_sizes import DeclaredSizes
from spotweld.frontend.export.exported_module import ExportedModule, Variant
from spotweld.frontend.export.formulas import (
    evaluate_formula,
    get_variables,
    join_conditions,
    substitute_variables,
)
from spotweld.frontend.export.size_space import (
    MAX_SIZE,
    CoverageError,
    Point,
    SizeSpace,
    trace_size_space,
)
from spotweld.program.saved.scalars import Formula
from spotweld.torch_internals.dynamo import compile_lock
from spotweld.torch_internals.export import (
    accept_symbolic_is_causal,
    allow_negative_integers,
    convert_to_formula,
    correct_size_guards,
    get_original_expression,
    get_trace_guards,
    suppress_fake_tensor_logs,
    trace_sizes_from_zero,
)
from spotweld.torch_internals.tensors import pytree

logger = logging.getLogger("spotweld")

# Two unnamed sizes that the module combines may be equal, or either may be 1. Each such pair
# triples the variants, so they must be equal unless the graph and the count are this small.
_MAX_BROADCAST_NODES, _MAX_BROADCAST_PAIRS = 100, 2


def export(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedModule:
    """Exports `module` for `spotweld.save`, so that it is right over the whole declared range.

    The arguments are those of `torch.export.export`. Where the module branches on a dynamic size,
    0 and 1 included, it is exported again for the other side. Raises `ExportError` for sizes that
    eager accepts and that cannot be covered.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}")
    with compile_lock(), suppress_fake_tensor_logs():
        return _export_variants(module, DeclaredSizes(module, args, kwargs or {}, dynamic_shapes))


def _export_variants(module: nn.Module, declared: DeclaredSizes) -> ExportedModule:
    exporter = _Exporter(module, declared)
    first = exporter.trace(declared.space, declared.space.example)
    if first.error is not None:
        raise first.error
    assert first.program is not None
    is_small = len(first.program.graph.nodes) <= _MAX_BROADCAST_NODES
    space = declared.infer_space(first.sizes, 0)
    broadcasting_space = declared.infer_space(first.sizes, _MAX_BROADCAST_PAIRS)
    if is_small and broadcasting_space != space:
        with contextlib.suppress(CoverageError):
            return _cover_space(exporter, broadcasting_space, first)
    try:
        return _cover_space(exporter, space, first)
    except CoverageError as error:
        raise ExportError(f"cannot export {type(module).__name__}: {error}") from None


def _cover_space(exporter: _Exporter, space: SizeSpace, first: _Trace) -> ExportedModule:
    """Exports variants for all of `space`, starting from `first`, the trace of the example."""
    first.guards, first.point = _read_guards(space, first.sizes), space.example

    def trace_at(point: Point) -> _Trace:
        return first if point == first.point else exporter.trace_other_point(space, point)

    variants: list[Variant] = []
    for trace in trace_size_space(space, [], space.example, trace_at):
        _add_variant(variants, trace)
    return ExportedModule(space, variants)


@dataclass
class _Trace:
    point: Point
    program: ExportedProgram | None
    error: Exception | None
    sizes: list[list[Any]]  # The traced values of `SizeSpace.shapes`.
    guards: list[Formula]


class _Exporter:
    def __init__(self, module: nn.Module, declared: DeclaredSizes):
        self._module, self._declared = module, declared

    def trace(self, space: SizeSpace, point: Point) -> _Trace:
        """Exports at `point`. The trace has the guards up to the end, or up to its error."""
        with trace_sizes_from_zero():
            trace = self._trace_once(space, point)
        if trace.error is None or not space.variables:
            return trace
        # Some code can be traced only in PyTorch's default way, which fixes sizes of 0 and 1.
        values = [value if value in (0, 1) else [index] for index, value in enumerate(point)]
        shapes = [[substitute_variables(size, values) for size in s] for s in space.shapes]
        trace = self._trace_once(replace(space, shapes=shapes), point)
        sizes = (size for shape in space.tensor_shapes for size in shape if get_variables(size))
        assumed = [("ge", size, 2) for size in sizes if evaluate_formula(size, point) > 1]
        trace.guards = [*(() if trace.error else assumed), *_read_guards(space, trace.sizes)]
        return trace

    def _trace_once(self, space: SizeSpace, point: Point) -> _Trace:
        args, kwargs = self._make_arguments(space, point)
        trace = _Trace(point, None, None, [], [])

        def observe_arguments(_: nn.Module, *arguments: Any) -> None:
            if not trace.sizes:
                leaves = self._declared.flatten(*arguments)
                trace.sizes = [[*v.shape] if isinstance(v, Tensor) else [v] for v in leaves]
                _assume_declared_sizes(space, trace.sizes)

        with (
            self._module.register_forward_pre_hook(
                observe_arguments, prepend=True, with_kwargs=True
            ),
            correct_size_guards(bool),
            accept_symbolic_is_causal(),
            allow_negative_integers(),
        ):
            try:
                trace.program = torch.export.export(
                    self._module, args, kwargs, dynamic_shapes=self._declared.make_hints(space)
                )
            except Exception as error:
                trace.error = error
        trace.guards = _read_guards(space, trace.sizes)
        return trace

    def trace_other_point(self, space: SizeSpace, point: Point) -> _Trace:
        """Like `trace`, but an error that eager does not share raises `ExportError`."""
        logger.info("exporting again for %s", space.format_point(point))
        trace = self.trace(space, point)
        if (
            trace.error
            and not space.has_empty_tensor(point)
            and self._can_run_in_eager(space, point)
        ):
            raise ExportError(
                f"cannot export {type(self._module).__name__} for {space.format_point(point)}, "
                f"which eager accepts. Narrow the declared range, or avoid this: {trace.error}"
            ) from trace.error
        if trace.error:
            logger.info("cannot export for these sizes: %s", trace.error)
            trace.guards += _build_no_broadcast_guards(space, trace)
        return trace

    def _can_run_in_eager(self, space: SizeSpace, point: Point) -> bool:
        """Runs on copies of the arguments, buffers and random state."""
        arguments = pytree.tree_map_only(Tensor, Tensor.clone, self._make_arguments(space, point))
        buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}
        with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
            torch.func.functional_call(self._module, buffers, *arguments)
            return True
        return False

    def _make_arguments(self, space: SizeSpace, point: Point) -> Any:
        leaves, seen = [], set()
        for leaf, shape in zip(self._declared.leaves, space.shapes, strict=True):
            sizes = [evaluate_formula(size, point) for size in shape]
            if isinstance(leaf, Tensor):
                # Export would take a tensor that is passed twice for one argument.
                is_usable = [*leaf.shape] == sizes and id(leaf) not in seen
                seen.add(id(leaf))
                leaves.append(leaf if is_usable else _resize_tensor(leaf, sizes))
            else:
                leaves.append(sizes[0] if shape else leaf)
        return self._declared.unflatten(leaves)


def _build_no_broadcast_guards(space: SizeSpace, trace: _Trace) -> list[Formula]:
    """Returns guards that the sizes in the last guard of a failed `trace` are not 1.

    Sizes that fail to match may still broadcast, which tracing rules out with no guard.
    """
    last = trace.guards[-1] if trace.guards else 0
    operands = last[1:] if isinstance(last, tuple) and last[0] == "ne" else ()
    return [
        ("ne", size, 1)
        for size in itertools.chain(operands, *space.tensor_shapes)
        if get_variables(size) & get_variables(last) and evaluate_formula(size, trace.point) > 1
    ]


def _resize_tensor(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a new tensor of `shape`, with the layout of `tensor` and its elements repeated."""
    resized = torch.empty_permuted(
        shape, get_memory_order(tensor), dtype=tensor.dtype, device=tensor.device
    )
    source = tensor.detach() if tensor.numel() else tensor.new_zeros([1] * tensor.dim())
    for dimension, size in enumerate(shape):
        indices = torch.arange(size, device=tensor.device) % source.size(dimension)
        source = source.index_select(dimension, indices)
    return resized.copy_(source)


def _zip_dynamic_sizes(space: SizeSpace, sizes: list[list[Any]]) -> list[tuple[Any, Formula]]:
    """Returns each size that is dynamic in `space` or symbolic in `sizes`, with its formula."""
    pairs = (zip(*pair, strict=False) for pair in zip(sizes, space.shapes, strict=False))
    return [
        (size, f)
        for shape in pairs
        for size, f in shape
        if get_variables(f) or isinstance(size, torch.SymInt)
    ]


def _assume_declared_sizes(space: SizeSpace, sizes: list[list[Any]]) -> None:
    """Tells the trace the declared ranges and equalities, by evaluating them as guards."""
    first_sizes: dict[int, torch.SymInt] = {}
    for size, formula in _zip_dynamic_sizes(space, sizes):
        if isinstance(formula, list):
            _, lower, upper, _ = space.variables[formula[0]]
            bool(size == first_sizes.setdefault(formula[0], size))
            bool(lower == -MAX_SIZE or size >= lower)
            bool(upper == MAX_SIZE or size <= upper)


def _read_guards(space: SizeSpace, sizes: list[list[Any]]) -> list[Formula]:
    """Returns the guards on `sizes`. Any other is on strides, which a saved program fixes."""
    fixed: list[Formula] = [
        ("eq", f, size) for size, f in _zip_dynamic_sizes(space, sizes) if type(size) is int
    ]
    pairs = [pair for pair in _zip_dynamic_sizes(space, sizes) if isinstance(pair[0], torch.SymInt)]
    symbols = {get_original_expression(size): formula for size, formula in pairs}
    guards = get_trace_guards(pairs[0][0]) if pairs else []
    return fixed + [
        convert_to_formula(g, symbols) for g in guards if g.free_symbols <= symbols.keys()
    ]


def _add_variant(variants: list[Variant], trace: _Trace) -> None:
    """Guards from inside an op can differ while the graph does not. Such traces are one variant."""
    assert trace.program is not None
    for index, variant in enumerate(variants):
        if _is_same_program(variant.program, trace.program):
            shared = [guard for guard in variant.guards if guard in trace.guards]
            sides = (
                [g for g in guards if g not in shared] for guards in (variant.guards, trace.guards)
            )
            variants[index] = variant._replace(
                guards=[*shared, ("or_", *map(join_conditions, sides))]
            )
            return
    variants.append(Variant(trace.program, trace.guards, trace.point))


def _is_same_program(first: ExportedProgram, second: ExportedProgram) -> bool:
    def describe(program: ExportedProgram) -> Any:
        modules = program.graph_module.modules()
        code = [module.code for module in modules if isinstance(module, fx.GraphModule)]
        constants = {name: value.dtype for name, value in program.constants.items()}
        return code, constants, program.call_spec.out_spec, program.graph_signature

    return describe(first) == describe(second) and all(
        value.equal(second.constants[name]) for name, value in first.constants.items()
    )
