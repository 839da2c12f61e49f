"""Turns an exported module into graphs, weights and a description: all of its file but the code."""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.errors import SaveError
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.frontend.export.capturing import Capture
from spotweld.frontend.export.checks import annotate_error_sources, list_unsupported_ops
from spotweld.frontend.export.exported_module import ExportedModule, Variant
from spotweld.frontend.export.folding import fold_constants
from spotweld.frontend.export.formulas import (
    format_formula,
    join_conditions,
    substitute_variables,
)
from spotweld.frontend.export.minimum_sizes import find_minimum_sizes
from spotweld.frontend.export.packing import pack_weights
from spotweld.frontend.export.signature import Signature, get_dtype_name, merge_results
from spotweld.frontend.export.size_space import CoverageError, Point, Variable, trace_size_space
from spotweld.frontend.export.weights import WeightLayout
from spotweld.frontend.importer.importing import import_graph
from spotweld.graph.nodes import Failure, Graph
from spotweld.program.saved.calls import escape_braces
from spotweld.program.saved.driver import Convention, Entry
from spotweld.program.saved.scalars import Formula
from spotweld.runtime.saved.signature import Tree
from spotweld.torch_internals.dispatch import disable_autocast
from spotweld.torch_internals.export import get_original_expression, suppress_fake_tensor_logs
from spotweld.torch_internals.tensors import get_value_range

logger = logging.getLogger("spotweld")
_PACKAGES = ("spotweld", "torch", "llvmlite")
_MAX_ENUMERATED_VALUES = 8


class UnsupportedOpsError(SaveError):
    """`obstacles` has a line for each op that has no generated code."""

    def __init__(self, obstacles: list[str]):
        super().__init__(obstacles)
        self.obstacles = obstacles

    def __str__(self) -> str:
        listed = "".join(f"\n  {obstacle}" for obstacle in self.obstacles)
        return f"these ops have no generated code, and a saved program has no fallback:{listed}"


@dataclass
class _Lowered:
    """A variant that has been traced again at one point, and imported unless that failed."""

    capture: Capture
    guards: list[Formula] = field(default_factory=list)
    error: Exception | None = None
    obstacles: list[str] = field(default_factory=list)
    graph: Graph = field(init=False)
    variables: list[Variable] = field(init=False)  # With the ranges that it holds for.
    written_arguments: set[str] = field(default_factory=set)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[fx.Node, Tensor] = field(default_factory=dict)


class Prepared:
    """Has the `convention`, the `layout` of the weights and the `description` of a file."""

    def __init__(self, exported: ExportedModule):
        self._exported, self._signature = exported, Signature(exported)
        # Variants share the constants that they fold, and the layouts that they give to weights.
        self._folded: dict[object, Any] = {}
        self._packed: dict[object, Any] = {}
        variants = self._lower_variants(())
        buffer_names = {name for variant in variants for name in variant.buffers}
        if any(variant.buffers.keys() != buffer_names for variant in variants):
            variants = self._lower_variants(buffer_names)
        self._build_description(variants)

    def _lower_variants(self, buffer_names: Collection[str]) -> list[_Lowered]:
        """`buffer_names` are weights that stay modifiable in a variant that only reads them."""
        space, lowered = self._exported.space, list[_Lowered]()
        for variant in self._exported.variants:

            def lower_at(point: Point, variant: Variant = variant) -> _Lowered:
                result = self._lower(variant, point, buffer_names, ())
                # Some ops can be lowered only for fixed sizes, which a few variants can provide.
                ranges = enumerate(result.variables)
                narrow = {n for n, v in ranges if 0 < v.upper - v.lower < _MAX_ENUMERATED_VALUES}
                if result.obstacles and narrow:
                    result = self._lower(variant, point, buffer_names, narrow)
                is_first = variant is self._exported.variants[0] or not space.has_empty_tensor(
                    point
                )
                if result.obstacles and is_first and point == variant.example:
                    raise UnsupportedOpsError(result.obstacles)
                return result

            try:
                for trace in trace_size_space(space, variant.guards, variant.example, lower_at):
                    lowered.append(trace)
            except CoverageError as error:
                if error.fixes_size:
                    raise SaveError(str(error)) from None
        return lowered

    def _lower(
        self, variant: Variant, point: Point, buffer_names: Collection[str], fixed: Collection[int]
    ) -> _Lowered:
        """An error is raised only for the example. Elsewhere, the program refuses such sizes."""
        space = self._exported.space
        is_example = variant is self._exported.variants[0] and point == variant.example
        logger.info("tracing for %s", space.format_point(point) or "fixed sizes")
        result = _Lowered(capture := Capture(self._exported, variant, point, fixed))
        try:
            with contextlib.nullcontext() if is_example else suppress_fake_tensor_logs():
                capture.trace()
            self._sort_inputs(result, buffer_names)
            result.obstacles = self._import(result)
            result.error = UnsupportedOpsError(result.obstacles) if result.obstacles else None
        except Exception as error:
            if is_example:
                raise
            result.error = error
        if result.error:
            logger.info("cannot save for these sizes: %s", result.error)
        if result.error and space.has_empty_tensor(point):
            # What fails for an empty tensor is taken to fail for every other size from 1 on.
            positive = (size for n, size in capture.symbols.items() if point[n] > 0)
            capture.symbolic.set_lower_bounds(
                dict.fromkeys(map(get_original_expression, positive), 1)
            )
        result.variables, result.guards = _get_ranges(capture), capture.get_guards()
        for index in capture.symbols:
            _, lower, upper, _ = result.variables[index]
            result.guards += [("ge", [index], lower), ("le", [index], upper)]
        return result

    def _sort_inputs(self, result: _Lowered, buffer_names: Collection[str]) -> None:
        """Finds what the graph writes to, and folds and packs the weights that it only reads."""
        capture, array_names = result.capture, self._signature.array_names
        inputs = capture.module.graph.find_nodes(op="placeholder")
        arrays = enumerate(array_names, len(capture.symbols))
        result.written_arguments = {name for index, name in arrays if index in capture.written}
        constants: dict[fx.Node, Tensor] = {}
        weights = enumerate(capture.weights.items(), len(inputs) - len(capture.weights))
        for index, (name, value) in weights:
            if index in capture.written or name in buffer_names:
                _reject_shared_storage(name, capture.weights)
                result.buffers[name] = value
            else:
                constants[inputs[index]] = value
        with torch.no_grad(), disable_autocast():
            result.weights = fold_constants(capture.module, constants, self._folded)
            pack_weights(result.weights, self._packed)

    def _import(self, result: _Lowered) -> list[str]:
        """Sets `result.graph`, for sizes as small as it can take, and returns its obstacles."""
        capture = result.capture
        minimum = find_minimum_sizes(capture)
        # Some ops cannot be lowered for a dimension that may be empty. Another variant takes that.
        for lowest in range(min(minimum.values(), default=2), 3):
            capture.symbolic.set_lower_bounds(
                {s: max(bound, lowest) for s, bound in minimum.items()}
            )
            graph = import_graph(capture.module, library_ops=None)
            if not (obstacles := list_unsupported_ops(graph)):
                break
        result.graph = annotate_error_sources(
            graph, len(capture.symbols), self._signature.array_names
        )
        return obstacles

    def _build_description(self, variants: list[_Lowered]) -> None:
        signature, self.layout = self._signature, WeightLayout()
        buffers = [self._describe_buffer(*item) for item in variants[0].buffers.items()]
        results = merge_results([signature.describe_results(item.capture) for item in variants])
        entries = []
        for index, variant in enumerate(variants):
            if results["kind"] == "choice":
                variant.graph.outputs.insert(0, index)
            entries.append(self._make_entry(variant))
        conditions = [
            (guard, Failure(ValueError, escape_braces(f"the sizes must satisfy {text}")))
            for guard in (*signature.get_derived_conditions(), *entries[0].guards)
            for text in [format_formula(guard, signature.size_names)]
        ]
        derived_count = len(conditions) - len(entries[0].guards)
        self.convention = Convention(
            len(signature.sizes), conditions[:derived_count], entries, conditions[derived_count:]
        )
        variables = [
            ranges[0]._replace(
                lower=min(v.lower for v in ranges), upper=max(v.upper for v in ranges)
            )
            for ranges in zip(*(variant.variables for variant in variants), strict=True)
        ]
        written = set[str]().union(*(variant.written_arguments for variant in variants))
        self.description: dict[str, Any] = {
            "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
            "system": sys.platform,
            "signature": {
                "sizes": signature.describe_sizes(variables),
                "arguments": signature.describe_arguments(written),
                "results": results,
            },
            "conditions": self._describe_conditions(variants, variables),
            "buffers": buffers,
            "targets": [],
        }

    def _make_entry(self, variant: _Lowered) -> Entry:
        variables, weights = self._signature.variables, variant.weights.items()
        return Entry(
            variant.graph,
            [variables[index] for index in variant.capture.symbols],
            [substitute_variables(guard, variables) for guard in variant.guards],
            [self.layout.add(value, node.meta["val"].stride()) for node, value in weights],
        )

    def _describe_conditions(
        self, variants: list[_Lowered], variables: list[Variable]
    ) -> list[str]:
        """Returns the guards of each variant, or nothing if the variants cover the ranges."""
        space = replace(self._exported.space, variables=variables)

        def can_fail(guard: Formula) -> bool:
            return space.find_uncovered([], [guard], [space.example]) is not None

        if not can_fail(("or_", False, *(join_conditions(item.guards) for item in variants))):
            return []
        conditions = (join_conditions(filter(can_fail, item.guards)) for item in variants)
        return [*map(self._signature.format, conditions)]

    def _describe_buffer(self, name: str, value: Tensor) -> Tree:
        """Describes the buffer `name`. The file omits an all-zero `value`, as a cache has."""
        is_zeros = not value.flatten().unsqueeze(1).contiguous().view(torch.uint8).any()
        strides = torch.empty_permuted(value.shape, get_memory_order(value), device="meta").stride()
        return {
            "name": name,
            "dtype": get_dtype_name(value, name),
            "shape": [*value.shape],
            "order": get_memory_order(value),
            "offset": None if is_zeros else self.layout.add(value, strides),
        }


def _get_ranges(capture: Capture) -> list[Variable]:
    """Returns the variables, narrowed to the ranges that the trace has for them."""
    variables = []
    for variable, value in zip(capture.space.variables, capture.values, strict=True):
        lower, upper = get_value_range(value) if isinstance(value, torch.SymInt) else (value, value)
        lower, upper = max(lower, variable.lower), min(upper, variable.upper)
        variables.append(variable._replace(lower=int(lower), upper=int(upper)))
    return variables


def _reject_shared_storage(name: str, weights: dict[str, Tensor]) -> None:
    memory = weights[name].untyped_storage().data_ptr()
    for other_name, value in weights.items():
        if other_name != name and value.numel() and value.untyped_storage().data_ptr() == memory:
            raise SaveError(f"{name} is modified, and shares its memory with {other_name}")
