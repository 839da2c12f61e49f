"""AOTAutograd: its entry point, its partitioner, its metadata, and its cache entries."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule, Node

from spotweld.torch_internals.dispatch import Kernel, disable_autocast, get_saved_tensor_hooks
from spotweld.torch_internals.patches import Patch, capture_cache_entries, patch_partitioner
from spotweld.torch_internals.tensors import pytree

_NEW_RESULTS = ("non_alias", "unsafe_view_alias")


def compile_ahead_of_time(
    module: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Kernel:
    from torch._dynamo.utils import flatten_graph_inputs
    from torch._functorch.aot_autograd import aot_module_simplified

    def compile_flat(module: GraphModule, inputs: Sequence[Any]) -> Kernel:
        return aot_module_simplified(module, inputs, **settings)

    if any(isinstance(example, list | tuple | dict) for example in example_inputs):
        return flatten_graph_inputs(module, example_inputs, compile_flat)
    return compile_flat(module, example_inputs)


def wrap_with_functionalization(function: Kernel) -> Kernel:
    """Functionalizes `function` as AOTAutograd does. Unlike torch.func, it allows autograd."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    return dispatch_functionalize(function, FunctionalTensorMode(_allow_token_discovery=True))


def trace_ops(function: Kernel, fakes: Sequence[Any], decompositions: Any) -> GraphModule:
    """Traces `function` to the ATen ops that AOTAutograd would, under any modes and hooks."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with (
        torch.no_grad(),
        disable_autocast(),
        enable_python_dispatcher(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        return make_fx(function, decompositions)(*fakes)


def find_backward_nodes(joint: GraphModule, result_count: int) -> set[Node]:
    """Returns the backward nodes of `joint`. Nodes that AOTAutograd's passes add have no tags."""
    tags = "is_forward", "must_be_in_forward"
    forward = {node for node in joint.graph.nodes if node.meta.get("partitioner_tag") in tags}
    forward.update(pytree.tree_leaves(joint.graph.output_node().args)[:result_count])
    for node in reversed(joint.graph.nodes):
        forward.update(node.all_input_nodes if node in forward else ())
    return set(joint.graph.nodes) - forward


def assign_to_partition(node: Node, graph: Literal["forward", "backward"]) -> None:
    """Stops the partitioner from moving `node` out of `graph`, or recomputing it in the other."""
    node.meta["partitioner_tag"] = f"must_be_in_{graph}"


def find_inputs_overwritten_after_graph(forward: GraphModule) -> list[Node]:
    """Returns the inputs whose new values `forward` returns for AOTAutograd's wrappers to store."""
    results = forward.graph.output_node().meta.get("desc", ())
    stored = [result.mutated_input for result in results if hasattr(result, "mutated_input")]
    inputs = forward.graph.find_nodes(op="placeholder")
    return [node for node in inputs if node.meta.get("desc") in stored] if stored else []


def partition_by_min_cut(
    joint: GraphModule,
    inputs: Any,
    always_saved: list[Node],
    fusible: Iterable[Any],
    recomputable: Iterable[Any],
    views: Iterable[Any],
    **settings: Any,
) -> tuple[GraphModule, GraphModule]:
    """Runs PyTorch's partitioner on `joint`, with these op packets in place of Inductor's lists."""
    from torch._functorch import partitioners
    from torch.utils._ordered_set import OrderedSet

    with patch_partitioner(
        always_saved,
        fusible_ops=OrderedSet(fusible),
        recomputable_ops=OrderedSet(recomputable),
        view_ops=OrderedSet(views),
    ):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)


def _get_metadata() -> Any:
    """Returns AOTAutograd's metadata for the graph that is being compiled."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def has_mutation_after_graph() -> bool:
    """Whether AOTAutograd itself will write to an input."""
    metadata = _get_metadata()
    return not metadata or metadata.num_mutated_inp_runtime_indices > 0


def needs_no_wrappers(module: GraphModule) -> bool:
    """Whether the graph is of a kind for which the wrappers do only what Spotweld does itself.

    The wrappers do the following. Spotweld does the first four, and keeps them for the rest.

    - Turn autocast off, as the graph has its casts.
    - Bump the versions of inputs that the graph overwrites.
    - Call an autograd function, in training.
    - Give incoming gradients the strides that were traced.
    - Turn autograd off for inference and on for training, or leave it as the graph does.
    - Store into inputs that need a gradient, and change inputs' shapes or storages.
    - Remake results that are inputs or views, with their history.
    - Detach inputs that get no gradient.
    - Merge inputs that overlap, and take tensor subclasses apart.
    - Pass on the tokens that order effects, and the states of generators.
    - Mark results as dynamic, so that the graph after a break is dynamic at once.
    - Turn off hooks on saved tensors that have become part of the graph.
    """
    if not (metadata := _get_metadata()):
        return False
    return (
        all(output.output_type.name in _NEW_RESULTS for output in metadata.output_info)
        and all(_is_only_overwritten(input_info) for input_info in metadata.input_info)
        and not metadata.tokens
        and metadata.grad_enabled_mutation is None
        and not (metadata.dynamic_outputs and may_end_in_break(module))
        and not any(isinstance(hook, GraphModule) for hook in get_saved_tensor_hooks())
    )


def may_end_in_break(module: GraphModule) -> bool:
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason is None or reason.graph_break


def _is_only_overwritten(input_info: Any) -> bool:
    """Returns whether the input is unmodified, or the graph itself only stores elements to it."""
    return input_info.mutation_type.name in ("NOT_MUTATED", "MUTATED_IN_GRAPH") and not (
        input_info.mutates_metadata
        or input_info.mutates_storage_metadata
        or input_info.mutation_inductor_storage_resize
        or (input_info.mutates_data and input_info.mutations_hidden_from_autograd)
    )


def find_input_view_results() -> list[int]:
    """Returns the indices of the results that AOTAutograd will regenerate as views of inputs."""
    if not (metadata := _get_metadata()):
        return []
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    results = enumerate(metadata.output_info, first)
    return [index for index, output in results if output.output_type.name == "alias_of_input"]


class TrainingConvention(NamedTuple):
    """A forward graph returns its results, the tensors to save, and the scalars to save.

    The backward graph takes those scalars, those tensors, and the gradients of results.
    """

    results: int
    tensors: int  # The end index of the saved tensors.
    unchecked: bool  # Whether some are kept where autograd does not check their versions.
    differentiable: tuple[int, ...]
    constant: tuple[int, ...]  # The other results that are tensors.
    tracked: tuple[int, ...]  # The inputs that require a gradient.
    mutated: tuple[int, ...]  # The inputs whose new values come before the user's results.
    views: tuple[int, ...]  # The user's results whose bases come after them.

    def add_extra_results(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        bases = (results[index]._base for index in self.views)
        return [*(inputs[index] for index in self.mutated), *results, *bases]


def infer_training_convention(
    forward: GraphModule, backward: GraphModule
) -> TrainingConvention | None:
    """Returns the convention of `forward` and `backward`, or None if it cannot describe them.

    It does not account for tensor subclasses.
    """
    metadata = _get_metadata()
    if (
        metadata.tokens
        or metadata.is_rng_op_functionalized
        or metadata.num_opaque_objects_saved_for_bw
        or metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw
    ):
        return None
    inputs, mutated = metadata.input_info, tuple(metadata.mutated_inp_runtime_indices)
    results = {index: output for index, output in enumerate(metadata.output_info, len(mutated))}
    tensors = {
        index: output
        for index, output in results.items()
        if issubclass(output.raw_type, torch.Tensor)
    }
    count = len(mutated) + len(results) + metadata.num_intermediate_bases
    differentiable = (
        *(
            index
            for index, input_index in enumerate(mutated)
            if inputs[input_index].mutates_data and inputs[input_index].requires_grad
        ),
        *(index for index, output in tensors.items() if _is_differentiable(output)),
        *range(len(mutated) + len(results), count),
    )
    returned = len(forward.graph.output_node().args[0])  # type: ignore[arg-type]
    if len(backward.graph.find_nodes(op="placeholder")) != returned - count + len(differentiable):
        return None
    kinds = [output.output_type.name for output in metadata.output_info]
    return TrainingConvention(
        results=count,
        tensors=returned - metadata.num_symints_saved_for_bw,
        unchecked=bool(getattr(metadata, "num_tensors_saved_with_no_vc_check", 0)),
        differentiable=differentiable,
        constant=tuple(index for index, output in tensors.items() if not output.requires_grad),
        tracked=tuple(index for index, info in enumerate(inputs) if info.requires_grad),
        mutated=mutated,
        views=tuple(n for n, kind in enumerate(kinds) if kind.endswith("save_as_output")),
    )


def _is_differentiable(result: Any) -> bool:
    is_computed = result.output_type.name in (*_NEW_RESULTS, "custom_function_view")
    return is_computed and getattr(result, "requires_grad_for_backward", result.requires_grad)


def create_output_code(program: Any) -> Kernel:
    """Wraps `program` in the `OutputCode` type that AOTAutograd's cache entries hold."""
    code: Any = _get_output_code_type()()
    code.program, code._boxed_call = program, True
    return code  # type: ignore[no-any-return]


@functools.cache
def _get_output_code_type() -> type:
    from torch._inductor.output_code import OutputCode

    methods = {
        "__call__": lambda self, arguments: self.program.run(arguments),
        "__reduce__": lambda self: (create_output_code, (self.program,)),
        "__deepcopy__": lambda self, memo: self,
        **dict.fromkeys(("prepare_for_serialization", "post_compile"), lambda *_: None),
    }
    return type("SpotweldCode", (OutputCode,), methods)


class AheadOfTimeEntry:
    """Captures AOTAutograd's cache entry, from which its wrappers can be rebuilt."""

    _entry: Any = None

    def capture_entry(self) -> Patch:
        def store_entry(entry: Any) -> None:
            entry.aot_joint_graph_str = None
            entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
            self._entry = entry

        return capture_cache_entries(store_entry)

    def __getstate__(self) -> dict[str, Any]:
        if self._entry is None:
            raise TypeError("AOTAutograd made no entry")
        return vars(self)

    def load(self) -> Kernel:
        from torch._functorch._aot_autograd import aot_autograd_result

        return aot_autograd_result.deserialize_bundled_cache_entry(self._entry)
