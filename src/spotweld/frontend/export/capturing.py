"""Traces an exported program again, as functional ATen ops with eager's formulas."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from spotweld.errors import SaveError
from spotweld.frontend.capture.decompositions import get_decomposition_table, use_eager_semantics
from spotweld.frontend.capture.recorder import has_effect
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.frontend.export.exported_module import (
    ExportedModule,
    Variant,
    get_argument_examples,
)
from spotweld.frontend.export.formulas import evaluate_formula, format_formula
from spotweld.frontend.export.interpreter import ObservingInterpreter
from spotweld.frontend.export.masks import get_mask_decompositions
from spotweld.frontend.export.size_space import MAX_SIZE, Point
from spotweld.frontend.export.weights import get_memory_key
from spotweld.program.saved.scalars import Formula
from spotweld.torch_internals.ahead_of_time import trace_ops, wrap_with_functionalization
from spotweld.torch_internals.dynamo import compile_lock
from spotweld.torch_internals.export import (
    SymbolicSizes,
    allow_aliases_in_control_flow,
    convert_to_formula,
    correct_size_guards,
    get_original_expression,
    has_data_mutation,
    suppress_fake_tensor_logs,
    use_python_kernels,
)
from spotweld.torch_internals.patches import disable_onednn
from spotweld.torch_internals.tensors import is_plain, pytree

aten = torch.ops.aten
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Capture:
    """The trace of one variant at one point of its size space.

    `module` takes `symbols`, the user's tensors and `weights`, and then writes to some of them.
    """

    module: fx.GraphModule
    results: list[Any]  # The user's flat results, as traced.
    written: list[int]  # Indices among the inputs of `module`.

    def __init__(
        self, exported: ExportedModule, variant: Variant, point: Point, fixed: Container[int]
    ):
        self.space, self.variant, self.symbolic = exported.space, variant, SymbolicSizes()
        self.point = point
        # Every variant takes its arguments in the layout of the first.
        self._examples = get_argument_examples(exported.variants[0].program)
        # The value of each variable. Tracing has no symbol for 0 or 1, nor for those `fixed`.
        self.values: list[Any] = [
            point[index]
            if point[index] in (0, 1) or index in fixed
            else self.symbolic.add(point[index], lower, None if upper == MAX_SIZE else upper)
            for index, (_, lower, upper, _) in enumerate(self.space.variables)
        ]
        self.symbols = {n: v for n, v in enumerate(self.values) if isinstance(v, torch.SymInt)}
        self.weights: dict[str, Tensor] = {}
        self._weight_names = self._collect_weights()
        # What `get_leaf_sizes` gave for the result of each exported node.
        self.node_results: dict[fx.Node, list[Sequence[Any]]] = {}
        self._squeeze_conditions: list[Any] = []
        self._installed_count = 0

    def _collect_weights(self) -> dict[str, str]:
        """Fills `weights`. Maps each name to the first under which the same tensor appears."""
        program, first_names, names = self.variant.program, dict[object, str](), {}
        stored = {**program.state_dict, **program.constants}
        for spec in program.graph_signature.input_specs:
            if spec.kind in _WEIGHTS:
                name = str(spec.target)
                require_dense(name, stored[name])
                names[name] = first_names.setdefault(get_memory_key(stored[name]), name)
                self.weights.setdefault(names[name], stored[name].detach())
            elif spec.kind is not InputKind.USER_INPUT:
                raise SaveError(
                    f"{spec.arg.name} is a {spec.kind.name.lower()}, which cannot be saved"
                )
        return names

    def trace(self) -> None:
        """Sets `module`, `results` and `written`. The guards then explain any error."""
        with self._use_eager_kernels(self._record_squeeze), self.symbolic.fake_mode:
            # A disjunction would tell the trace nothing, and slow each of its later proofs.
            for guard in (g for g in self.variant.guards if "or_" not in repr(g)):
                if not evaluate_formula(guard, self.values):
                    raise SaveError(
                        f"the example does not satisfy {format_formula(guard, self.space.names)}"
                    )
            self._installed_count = len(self.symbolic.get_guards())
            arguments, weights = self._make_fakes(self.values)
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            inputs = [*self.symbols.values(), *tensors, *weights]

            def run(*values: Any) -> list[Any]:
                traced = {id(fake): value for fake, value in zip(inputs, values, strict=True)}
                traced_arguments = [traced.get(id(argument), argument) for argument in arguments]
                traced_weights = [traced[id(weight)] for weight in weights]
                self.results = self._run(traced_arguments, traced_weights, self._record_result)
                self.written = [
                    index for index, value in enumerate(values) if has_data_mutation(value)
                ]
                return [
                    *(values[index] for index in self.written),
                    *filter(_is_dynamic, self.results),
                ]

            with fx.traceback.preserve_node_meta():
                table = get_decomposition_table() | get_mask_decompositions()
                self.module = trace_ops(wrap_with_functionalization(run), inputs, table)
        _store_written(self)
        _drop_effect_tokens(self.module.graph, len(inputs))

    def run_on_fakes(self, values: Sequence[Any], observe: Callable[[fx.Node, Any], None]) -> None:
        """Runs the exported graph where the variables have these integer `values`."""
        with (
            self._use_eager_kernels(bool),
            SymbolicSizes().fake_mode,
            use_python_kernels(),
            torch.no_grad(),
            suppress_fake_tensor_logs(),
        ):
            self._run(*self._make_fakes(values), observe=observe)

    def get_guards(self) -> list[Formula]:
        """Returns the conditions under which the trace holds, but for its symbols' ranges."""
        symbols = {get_original_expression(size): [index] for index, size in self.symbols.items()}
        added = self.symbolic.get_guards()[self._installed_count :]
        formulas = [convert_to_formula(guard, symbols) for guard in added]
        # But for `squeeze`, tracing asks whether a size is 1 to work out strides, or before it
        # requires the size to equal another. No result shows the former.
        formulas = [formula for formula in formulas if (formula[0], *formula[2:]) != ("ne", 1)]
        formulas += [convert_to_formula(item, symbols) for item in self._squeeze_conditions]
        fixed = [("eq", [n], v) for n, v in enumerate(self.values) if n not in self.symbols]
        guards = [*self.variant.guards, *fixed, *formulas]
        return [*{repr(guard): guard for guard in guards}.values()]

    @staticmethod
    @contextlib.contextmanager
    def _use_eager_kernels(record_squeeze: Callable[[Any], object]) -> Iterator[None]:
        with (
            compile_lock(),
            use_eager_semantics(),
            disable_onednn(),
            correct_size_guards(record_squeeze),
            allow_aliases_in_control_flow(),
        ):
            yield

    def _record_squeeze(self, is_one: torch.SymBool) -> None:
        condition = get_original_expression(is_one)
        self._squeeze_conditions.append(condition if is_one else ~condition)

    def _record_result(self, node: fx.Node, result: Any) -> None:
        self.node_results[node] = get_leaf_sizes(result)

    def _make_fakes(self, values: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        """Returns the flat arguments and the weights, dense and in their examples' memory order."""

        def make_fake(example: Any, shape: Sequence[Any]) -> Any:
            if not isinstance(example, Tensor):
                return shape[0] if shape else example
            return torch.empty_permuted(shape, get_memory_order(example), dtype=example.dtype)

        shapes = ([evaluate_formula(size, values) for size in s] for s in self.space.shapes)
        arguments = [make_fake(*pair) for pair in zip(self._examples, shapes, strict=True)]
        return arguments, [make_fake(weight, weight.shape) for weight in self.weights.values()]

    def _run(
        self, arguments: list[Any], weights: list[Tensor], observe: Callable[[fx.Node, Any], None]
    ) -> list[Any]:
        """Returns the user's flat results, each tensor as a new and contiguous one."""
        program, remaining = self.variant.program, iter(arguments)
        by_name, signature = dict(zip(self.weights, weights, strict=True)), program.graph_signature
        inputs = {
            (spec.kind in _WEIGHTS, spec.target or spec.arg.name): (
                by_name[self._weight_names[str(spec.target)]] if spec.target else next(remaining)
            )
            for spec in signature.input_specs
        }
        values = ObservingInterpreter(program.graph_module, observe).run_graph(*inputs.values())
        results = []
        for value, spec in zip(values, signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                is_tensor = isinstance(value, Tensor)
                results.append(
                    value.clone(memory_format=torch.contiguous_format) if is_tensor else value
                )
            elif spec.kind.name.endswith("MUTATION"):
                inputs[spec.kind is not OutputKind.USER_INPUT_MUTATION, spec.target].copy_(value)
            else:
                raise SaveError(f"a result is a {spec.kind.name.lower()}, which cannot be saved")
        return results


def get_leaf_sizes(result: Any) -> list[Sequence[Any]]:
    """Returns the shape of each leaf of `result`. A number is its own only size."""
    return [v.shape if isinstance(v, Tensor) else [v] for v in pytree.tree_leaves(result)]


def require_dense(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and not (value.is_cpu and is_plain(value)):
        raise SaveError(f"{name} is not a dense tensor on the CPU. Export the model there.")


def _is_dynamic(value: Any) -> bool:
    return isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _store_written(capture: Capture) -> None:
    """Replaces the leading results, the new values of inputs, with copies into those inputs."""
    graph = capture.module.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results: Sequence[Any] = output.args[0]  # type: ignore[assignment]
    for index, value in zip(capture.written, results, strict=False):
        with graph.inserting_before(output):
            store = graph.call_function(aten.copy_.default, (inputs[index], value))
        store.meta = value.meta | {"val": inputs[index].meta["val"]}
    output.args = (results[len(capture.written) :],)


def _drop_effect_tokens(graph: fx.Graph, input_count: int) -> None:
    """Removes metadata assertions, and the effect tokens after the first `input_count` inputs.

    Ops with effects stay in order without the tokens.
    """
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        with graph.inserting_before(node):
            call = graph.call_function(node.args[1], node.args[2:], node.kwargs)
        call.meta = node.meta | {"val": None}
        node.replace_all_uses_with(call)
        graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.is_impure() or has_effect(node))
    for token in graph.find_nodes(op="placeholder")[input_count:]:
        graph.erase_node(token)
